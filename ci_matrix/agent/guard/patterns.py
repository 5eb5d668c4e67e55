"""Holds what the guard recognises in output, processes and stacks, as data.

Patterns are text, which `re` compiles on first use, so a short command pays for none of them. The lines that
they see are cut to a fixed length.
"""

_DIGITS = r"\d{1,20}(?:,\d{3}){0,4}(?:\.\d{1,20})?"
_N = rf"(?<![\d.]){_DIGITS}"  # a number, from its first digit
_IS = r"""["']?\ {0,3}[:=]?\ {0,12}["'\[(#]?"""  # between a name and its value, in prose, logfmt or JSON
_OF = r"(?:\ {0,3}/\ {0,3}|\ (?:out\ )?of\ )"  # between a number and its total
_WHOLE = rf"(?![\d.]*\d)(?!{_OF}\d|%)"  # the number has ended, and has no total
_TIME_UNIT = r"(?:[nuµm]?s|secs?|[Ss]econds?|m|mins?|[Mm]inutes?|h|hrs?|[Hh]ours?)"
_SIZE_UNIT = r"(?:[kKMGT]i?[Bb]?|B|[kmg]b?|bytes)"

# Output: what comes back changed without saying anything new

# A date with no time of day names a thing, such as a day's data. A number after a plural counts things.
CLOCKS = rf"""(?x)
      \b(?:\d{{4}}[-/]\d\d[-/]\d\d|\d{{1,2}}/(?:\d\d|[A-Z][a-z]{{2}})/\d{{2,4}})[T_:,\ ]{{1,2}}(?=\d\d?:\d\d)
    | \b\d{{8}}[T_-]\d{{6}}Z?
    | \b(?:[IWEFV]\d{{4}}|\d\d[-/]\d\d)\ (?=\d\d:\d\d:)                         # glog's and vLLM's day
    | \b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)\b | \b(?:Jan|Feb|Ma[ry]|Apr|Ju[nl]|Aug|Sep|Oct|Nov|Dec)\ +\d\d?\b
    | (?<![\d.])(?<!sha)\d{{1,4}}(?::\d\d){{1,2}}(?!\d)(?:[.:]\d{{1,9}}|,\d{{3}}(?![\d,.]))?(?:\ [AP]M)?
    | (?<![\w.])(?<![a-z]{{3}}s[=\ ])(?<![a-z]{{3}}s:\ )
      (?:1[6-9]|2[01])\d{{8}}(?:\.\d+|(?:\d{{3}}){{0,3}})(?![\d/]|\ ?(?:bytes|B\b|tokens|of\ ))
    | ^\[\ *\+?\d+\.\d+\]                                                       # seconds since the start
    | (?<![a-zA-Z])(?i:elapsed|uptime|waited|eta|age|timestamp|ts|(?<!\w[_\ ])time|t(?==\d+\.)|clock|now|idle)
      (?:[_\ ]?(?:time|[mn]?s|sec|seconds|for))?{_IS}{_N}{_WHOLE}(?:\ ?{_TIME_UNIT}\b)?
"""
DURATIONS = rf"""(?x)(?<![\w./])(?<!\w-)(?:{_N}\ ?{_TIME_UNIT}){{1,3}}(?![\w/])
    | (?<=_)(?:[mn]?s|secs?|seconds){_IS}{_N}{_WHOLE}"""
# An id is known by its form. A small decimal number may as well count the work, so it is one only as a pid or a port.
# A hash in a file's name, or a digest, tells one piece of work from another.
IDS = rf"""(?x)
      \b[0-9a-fA-F]{{8}}(?:-[0-9a-fA-F]{{4}}){{3}}-[0-9a-fA-F]{{12}}\b | \b0x[0-9a-fA-F]{{4,}}
    | (?<![a-zA-Z])(?i:[pt]id|port|nonce){_IS}\d+{_WHOLE}
    | (?<![a-zA-Z])(?i:(?:req|request|trace|span|session|correlation|conn)[-_\ ]?id|rid)(?![a-zA-Z]){_IS}[\w-]{{6,64}}
    | (?<![a-zA-Z])(?i:id|req|request|trace|span|session|nonce)["']?\ ?[:=]\ ?["']?[a-zA-Z\d]{{6,64}}(?![\w/-])
    | (?<![a-zA-Z\d.])(?<!sha256[:-])(?=[a-f]{{0,63}}\d)(?=\d{{0,63}}[a-f])[0-9a-f]{{6,64}}(?![a-zA-Z\d/]|\.[a-z])
    | (?:(?<=\.\d)|(?<=\.\d\d)|(?<=\.\d\d\d)|(?<=localhost)|(?<=\])):\d{{4,5}}\b | ',\ \d{{5}}\)  # a port
"""
ATTEMPTS = rf"""(?ix)
      (?<![a-z])(?:attempts?|retry|retries|try|tries|polls?|ping|probe|(?:heart-?)?beat|keep-?alive|icmp_seq)
      (?:[_\ ](?:count|no|number))?{_IS}\d+{_WHOLE}
    | (?<![/\d])(?<!of\ ){_N}(?:st|nd|rd|th)?\ (?:more\ )?(?:attempts?|retry|retries|try|tries|polls?)\b
    | \bRetry\(total=\d+
"""
SPINNERS = "[\u2800-\u28ff\u25d0-\u25d3\u25f4-\u25f7]"
RATES = rf"(?:{_N}|\?)\ ?[a-zA-Z]{{0,10}}/(?:s|sec|it|step|batch|min)\b"

RESOURCES = r"""(?x:(?<![a-zA-Z])(?i:
    mem|memory|v?ram|rss|vsz|vms|swap|heap|hbm|cpu|[ghx]pu|util|utili[sz]ation|usage|temp|temperature|power|fan
    |disk|free|used|avail|available|allocated|reserved|load(?:avg|\ avg|\ average|\d+)|load(?=["':=]|\ \d+\.)
    |threads|fds|procs|connections|net|rx|tx)(?![a-zA-Z]))"""
# A device's own number, as in "GPU 3", is no reading. Nor is a whole number of threads, which a benchmark may vary.
NAMED_READINGS = rf"""(?x)
    (?!(?i:[cghx]pu\ ?\d+(?![.\d])|threads=|procs=|connections=))
    {RESOURCES}(?:[_.][a-zA-Z_.]{{0,20}})?(?:\ ?[\[(][\w%]{{1,5}}[\])])?{_IS}
    {_N}{_WHOLE}(?:,?\ {{1,12}}\d+\.\d+(?!\d*%)){{0,2}}
"""
READINGS = rf"""(?x)(?<![\w.])(?P<value>{_DIGITS})(?:\ ?(?P<own_unit>{_SIZE_UNIT}|W)?{_OF}(?P<total>{_DIGITS}))?
    \ ?(?P<unit>%|{_SIZE_UNIT}(?:/s)?|°?C|W|[MG]Hz)(?!\w)"""
LABEL = r"""[a-zA-Z][\w.-]*(?:\ \d{1,2})?["']?\ {0,3}[:=]?\ {0,12}["']?$"""  # the name right before a number
NAMED_AFTER = rf"\ ?{RESOURCES}(?!\ ?[:=]|\ \d)"
# Units that only a monitor prints, also as `nvidia-smi --format=csv` spaces them.
MONITOR_UNITS = (
    r"(?<![\w.])[\d.]{1,9} ?(?:°?C|W|[MG]Hz)(?!\w)|\d %,|\d MiB ?[,|]|, \d+ (?:%|MiB)(?!\))|\dMiB +\||% \| +\d+ ?MiB"
)
# What well-known monitors print, by its whole form. Whatever else stands in such a line is judged as usual.
_AMOUNT = r"\d[\d.,]{0,19}(?:[KMGTP]i?|B)?(?!\S)"
MONITOR_OUTPUT = rf"""(?x)
      \bup\ +\d+(?:\ days?|\ min|:\d\d),.{{0,40}}load\ average:(?:\ [\d.,]+){{3}}                 # uptime, w and top
    | (?<![\d.])(?:\d{{1,4}}\.\d\d\ ){{3}}\d+/\d+\ \d+                                          # /proc/loadavg
    | \bTasks:\ +\d+\ total,\ +\d+\ running(?:,\ +\d+\ (?:(?:d-)?sleep(?:ing)?|stopped|zombie))+
    | ^(?:%Cpu|[KMG]iB\ (?:Mem|Swap)).*                                                       # top
    | \b(?:Mem:|Swap:|(?:Total|Low|High|Comm):\ \ )(?:\ +{_AMOUNT}){{3,7}}                      # free
    | ^\S+(?:\ +{_AMOUNT}){{3}}\ +\d+%\ /                                                      # df
"""
# Headers under which rows of bare numbers are readings: vmstat, top and ps, iostat and sar, dmon, *-smi.
MONITOR_HEADERS = r"""(?x)\bswpd\ +free\b|\bPID\b.*%(?:CPU|MEM)|%(?:idle|util)\b|\bkB_read/s|\bpwr\ +g?temp\b
    |\b(?:utilization|memory|temperature|power)\.(?:gpu|aip|used|free|draw)\b|\bSCLK\ +MCLK\b|\bMEM\ USAGE\b"""
INDEX_COLUMNS = r"(?i)(?:time\w*|date|ts|t|elapsed\w*|device|pid)$"

# A notice of waiting, or the server's side of a poll. Its words erase only the numbers in WAIT_COUNTS.
WAITS = r"""(?ix)(?<![\w/-])(?:
      (?:a?waiting|waited)(?!:\ \d)|wait\ for|retrying|polling|(?:re)?connecting|sleeping|heart-?beat|keep-?alive
    | still\ (?:running|alive|here|working|pending|\w+ing)|alive|not\ (?:yet\ )?(?:ready|available|up)|not\ yet
    | health(?:\ ?check|y)?|connection\ refused|trying\ again|will\ retry|no\ available\ shared\ memory
    | status["']?[:=]\ ?["']?(?:pending|queued|waiting)
    )(?![\w/]|\.py)"""
POLLS = r"""(?x)\b(?:GET|HEAD)\ (?:\w+://[^/\s]+)?/(?:\S*/)?(?:health\w*|ready\w*|live\w*|ping|status|metrics|models)?
    /?(?:[?\s"]|$)"""
# In such a notice, a number that names no thing counts the waiting itself. A poll's query holds a new token each time.
WAIT_COUNTS = rf"""(?ix)
      (?:^|(?<=[~,(\[\#:])(?<!\w[\[(:])|(?<=\.\.))\ {{0,3}}{_N}{_WHOLE}(?!\ ?[a-z])
    | (?<![a-z])(?:seq|id|count|n|tick|check|loop|latency|alive|waiting|running){_IS}{_N}{_WHOLE}
    | {_N}\ (?:times|checks)\b | \?\S+
"""

# Output: what says that work goes on

# A count with its total, a share, or a step, all of which rise within a round of work.
_COUNTED = r"(?:(?<=step)|(?<=iter)|(?<=iteration)|(?<=epoch)|(?<=batch))"
COUNTS = rf"""(?ix)(?:(?P<counted>{_COUNTED}["':=\ ]{{1,8}}|^(?=\d+$))|(?<![\d.,/]))
    (?P<value>{_DIGITS})(?!\d)
    (?:\ ?(?P<own_unit>{_SIZE_UNIT})?s?{_OF}(?P<total>{_DIGITS})(?![\d/]))?
    (?(total)|(?(counted)|(?=%|it\b)))(?:\ ?(?P<unit>%|{_SIZE_UNIT}(?!\w)))?"""
STATED_PROGRESS = rf"(?i){_COUNTED}{_IS}\d|(?<![\d/.])\d+{_OF}\d+(?![\d/.]|\ ?[KMG])|\bloss\b"
BARS = r"(?<=%)\|[^|]{0,200}\||[\[|][-=#>.\ ]{3,200}[\]|]|[\u2500-\u25a0]+"
CASE_NAMES = r"(?<=\w)\[[^\[\]\s]{1,200}\](?!:)"  # as in `attention[5s-1024]`, and not in `sshd[412]:`
# Whatever tells one thing that passed from the next is its name, though it has the form of an id, a size or a time.
PASSES = r"(?i)(?<![\w-])(?:passed|(?-i:PASS)|verified)\b|\.\.\. ?ok\b"
# A time that a finished piece of work took is a result, not a clock.
TIMINGS = r"""(?ix)\b(?:took|latency|(?:done|finished|completed|passed|ok)\ in|time\ per
    |per\ (?:iter|step|batch|call)\w*|(?:step|iter|iteration|batch|forward|backward)[_\ ]time)(?![a-z])"""
# Marks are any characters. A row that comes whole must not be a rule of dashes, and a first mark not a spinner.
FULL_ROW_OF_MARKS = r"(?:(?=.*\.\.)[.A-Za-z]{10,}|([A-Za-z])\1{9,})(?: +\[ *\d+%\])?"
FIRST_MARKS = r"[.A-Za-z#]|[.FEsxX]+"
TEST_RESULTS = r"""(?x)::\S.*\ (?:PASSED|FAILED|SKIPPED|XFAIL|XPASS)\b|\b(?:PASSED|FAILED|SKIPPED)\ \S+::
    |^test\S*\ .*\.\.\.\ (?:ok|FAIL|ERROR|skipped)|^\[\ +(?:OK|FAILED)\ +\]\ \w|\bTest\ +\#\d+:.*(?:Passed|Failed)"""
# A name is published, so each pattern takes nothing else of its line, and no parameter.
TEST_NAMES = r"""(?x)(?<![\w./-])([\w./-]+\.py(?:::\w+)*::test\w*)|^\[\ RUN\ +\]\ ([\w/]+\.[\w/]+)
    |^\ *Start\ +\d+:\ ([\w.:/-]+)$|^(test\w*\ \([\w.]+\))\ \.\.\."""

# What follows a summary without being new work.
EPILOGUES = r"""(?x)(?i:warn)|^Exception\ ignored|^Traceback\ |^\w+(?:Error|Exception)\b|leaked|^-+\ Logging\ error
    |^Total\ Test\ time|^The\ following\ tests|^Errors\ while\ running|^Label\ Time\ Summary|\ sec\*proc\b
    |^\[\ \ (?:FAILED|SKIPPED)\ |destroy_process_group"""

# Processes

SHELLS = frozenset(("sh", "bash", "dash", "ash", "zsh", "ksh", "ci-matrix-sh"))
# Clients of work that runs elsewhere: under a daemon, in a container or on another machine.
REMOTE_CLIENTS = frozenset(
    """docker docker-compose docker-buildx podman podman-remote nerdctl ctr crictl buildctl kubectl oc helm argo
    ssh scp sftp pdsh mosh srun salloc sbatch sattach qsub qrsh bsub bwait jsrun flux condor_wait
    ray sky modal dstack runai torchx gcloud aws az gh systemd-run
    bazel bazelisk buck2 gradle gradlew sccache distcc icecc nix nix-build adb""".split()  # noqa: SIM905
)
# With such an argument a client waits for no work. With one of the next, a poll beside it does not wait for it.
TUNNELS = {"ssh": r"-[a-zA-Z]{0,5}N[a-zA-Z]{0,5}", **dict.fromkeys(("kubectl", "oc"), "port-forward|proxy")}
FOLLOWERS = frozenset(("logs", "events", "stats"))
# They print the machine's readings, whatever the job does.
MONITORS = frozenset(
    """nvidia-smi dcgmi tegrastats gpustat nvitop nvtop rocm-smi rocm_smi.py amd-smi amdsmi_cli.py hl-smi xpu-smi
    intel_gpu_top npu-smi tpu-info neuron-monitor top htop atop vmstat iostat mpstat pidstat sar dstat dool free
    uptime df ps""".split()  # noqa: SIM905
)
# Podman has no daemon, so these fall to the guard as orphans. They keep containers, which may be another step's.
CONTAINER_KEEPERS = frozenset(("conmon", "catatonit", "podman pause"))
FILTERS = frozenset(("tee", "cat", "ts"))  # they write what another process said
READERS = frozenset(("grep", "sed", "awk", "gawk", "mawk", "tail", "head", "sort", "cut", "tr", "wc"))
PIPELINE_TOOLS = FILTERS | READERS
INITS = frozenset(("tini", "docker-init", "dumb-init"))
POLLERS = frozenset(("sleep", "timeout", "curl", "wget", "nc"))  # what a script waits for a server with
PYTHONS = r"(?:lib)?(?:python|pypy)[\d.]*[a-z]?(?:\.so[\d.]*)?"
# A Python's script or module.
TESTS_AND_TRAININGS = r"""(?x)pytest|py\.test|unittest|nose2|torchrun|torch\.distributed\.(?:run|launch)
    |deepspeed(?:\.launcher\.\w+)?|accelerate(?:-launch|\.commands\.launch)|gaudi_spawn\.py|test_\w+\.py|\w+_test\.py
    |(?:\w+\.)*(?:run_?)?(?:tests?|(?:pre)?train(?:ing)?|fine_?tune)(?:\.py)?"""
# `train_gpt.py` trains and `train_test_split.py` does not, so these count only once they have loaded the wheel.
LIKE_TRAININGS = r"(?:.*[._-])?(?:(?:pre)?train|fine_?tun|sft|main\b|bench)[\w.-]*"
ONLY_ASKS = frozenset(("--version", "--help", "-h", "--collect-only", "--co"))
RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID", "LOCAL_RANK")
SIZE_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
LOCAL_RANK_VARIABLES = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")
LOCAL_SIZE_VARIABLES = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
# Functions of the kernel in which a thread sleeps.
THREAD_WAITS = rb"futex"  # for another thread, or a process that shares its memory
DEAF_WAITS = rb"futex|nanosleep|do_wait|pipe_read"  # no connection ends these
LOCK_WAITS = rb"lock_inode_wait|lock_file_wait|fcntl_setlk"
EVENT_WAITS = r"ep_poll|epoll_wait"

# Stacks, matched against FILE:FUNCTION, where the function's name is without its class

# Waits for a peer, which burn a core without working. A wait for the device is not one: the kernel may be long.
KNOWN_WAITS = r"""(?x)/distributed_c10d\.py:|/distributed/rendezvous\.py:|/file_baton\.py:wait$
    |/shm_broadcast\.py:acquire_(?:read|write)$"""
# A name proves less, so such a function is a wait only while it stands in a `while` loop.
NAMED_WAITS = r":_?(?:\w*barrier|all_?reduce|all_?gather\w*|reduce_scatter\w*|all_?to_?all\w*|init_process_group)$"
# These sleep until another process comes, so a process that stands there is seldom the culprit.
PEER_WAITS = r"/multiprocessing/(?:synchronize|connection|queues)\.py:|/threading\.py:_wait$|/filelock/"
CHILD_WAITS = r"/multiprocessing/(?:popen_\w+|process|pool)\.py:(?:join|wait|poll|get)$|/subprocess\.py:"
EXIT_WAITS = r"/threading\.py:_shutdown$|/multiprocessing/util\.py:_exit_function$"
ENDLESS_LOOPS = r"while\b|for\b.* in .*\b(?:count|cycle|repeat|iter)\("  # matched against a line of source
TEST_RUNNERS = r"/_pytest/runner\.py:|/unittest/case\.py:run$"
RANK_SPAWNERS = r"/torch/multiprocessing/spawn\.py:_wrap$"
# Native calls that say no more than the Python frame above them does.
RUNTIME_CALLS = r"^_?Py|\((?:(?:lib)?python|lib(?:c|pthread|stdc\+\+|ffi)[.-]|_?[a-z]+\.cpython)"
LIBRARY_FILES = r"/(?:site|dist)-packages/|/lib(?:64)?/python[\d.]+t?/|^<frozen|/bin/[\w-]+$"
