"""What the guard recognises, as data.

Patterns are text, which `re` compiles on first use, so a short command pays for none of them. The lines that
they see are cut to a fixed length.
"""

_N = r"(?<![\d.,])\d{1,20}(?:[.,]\d{1,20}){0,4}"  # a number, from its first digit
_IS = r"""["']?\ {0,3}[:=]?\ {0,12}["'\[(#]?"""  # between a name and its value, in prose, logfmt or JSON
_TIME_UNIT = r"(?:[nuµm]?s|secs?|[Ss]econds?|m|mins?|[Mm]inutes?|h|hrs?|[Hh]ours?)"
_SIZE_UNIT = r"(?:[kKMGT]i?[Bb]?|B|[kmg]b?|bytes)"

# Output: what comes back changed without saying anything new

CLOCKS = rf"""(?x)
      \b\d{{4}}[-/]\d\d[-/]\d\d[T_\ ]? | \b\d{{1,2}}/(?:\d\d|[A-Z][a-z]{{2}})/\d{{4}}:? | \b\d{{8}}[T_-]\d{{6}}Z?
    | \b(?:[IWEFV]\d{{4}}|\d\d-\d\d)\ (?=\d\d:)                                 # glog's and vLLM's day
    | \b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)\b | \b(?:Jan|Feb|Ma[ry]|Apr|Ju[nl]|Aug|Sep|Oct|Nov|Dec)\ +\d\d?\b
    | (?<![\d.])\d{{1,4}}(?::\d\d){{1,2}}(?!\d)(?:[.,:]\d{{1,9}})?(?:\ [AP]M)?
    | (?<![\w.])(?:1[6-9]|2[01])\d{{8}}(?:\.\d+|(?:\d{{3}}){{0,3}})(?![\d/]|\ ?(?:bytes|B\b|tokens|of\ ))
    | ^\[\ *\+?\d+\.\d+\]                                                       # seconds since the start
    | (?<![a-zA-Z])(?i:elapsed|uptime|waited|eta|age|timestamp|ts|time|clock|now|duration|latency(?=_?ms)|idle)
      (?:[_\ ]?(?:time|[mn]?s|sec|seconds|for))?{_IS}\d[\d.]*
"""
DURATIONS = rf"(?<![\w.])(?<!\w-)(?:{_N}\ ?{_TIME_UNIT}){{1,3}}(?![\w/])"
IDS = rf"""(?x)
      \b[0-9a-fA-F]{{8}}(?:-[0-9a-fA-F]{{4}}){{3}}-[0-9a-fA-F]{{12}}\b | \b0x[0-9a-fA-F]{{4,}}
    | (?<![a-zA-Z])(?i:(?:req|request|trace|span|session|correlation|conn|connection)[-_\ ]?id
                      |[rpt]id|seq|nonce)(?![a-zA-Z]){_IS}[\w-]+
    | (?<![a-zA-Z])(?i:id|req|request|trace|span|session)["']?\ ?[:=]\ ?["']?[\w-]{{6,}}
    | (?<![a-zA-Z\d.])(?=[a-f]{{0,63}}\d)(?=\d{{0,63}}[a-f])[0-9a-f]{{6,64}}(?![a-zA-Z\d])
    | (?:(?<=\.\d)|(?<=\.\d\d)|(?<=\.\d\d\d)|(?<=localhost)|(?<=\])):\d{{4,5}}\b | ',\ \d{{5}}\)  # a port
"""
ATTEMPTS = rf"""(?ix)
      (?<![a-z])(?:attempts?|retry|retries|try|tries|polls?|ping|probe)(?:[_\ ](?:count|no|number))?
      {_IS}\d+(?:\ ?(?:/|of)\ ?\d+)?
    | {_N}(?:st|nd|rd|th)?\ (?:more\ )?(?:attempts?|retry|retries|try|tries|polls?|times)\b
    | \bRetry\(total=\d+
"""
SPINNERS = "[\u2800-\u28ff\u25d0-\u25d3\u25f4-\u25f7]"

RESOURCES = r"""(?x:(?<![a-zA-Z])(?i:
    mem|memory|v?ram|rss|vsz|vms|swap|heap|hbm|cpu|[ghx]pu|util|utili[sz]ation|usage|temp|temperature|power|fan
    |disk|free|used|avail|available|load(?:avg|\ avg|\ average|\d+)|load(?=["':=]|\ \d+\.)|threads|fds|procs
    |connections|net|rx|tx)(?![a-zA-Z]))"""
# A device's own number, as in "GPU 3", is no reading.
NAMED_READINGS = rf"""(?x)
    (?![cghxCGHX][pP][uU]\ ?\d+(?![.\d])){RESOURCES}[\w.]{{0,20}}(?:\ ?[\[(][\w%]{{1,5}}[\])])?{_IS}
    {_N}(?:(?:\ ?/\ ?|,?\ {{1,12}})\d+(?:\.\d+)?)*
"""
READINGS = rf"(?<![\w.])(?:{_N}\ ?/\ ?)?{_N}\ ?(?:%|{_SIZE_UNIT}(?:/s)?|°?C|W|[MG]Hz)(?!\w)"
# Units that only a monitor prints, also as `nvidia-smi --format=csv` spaces them.
MONITOR_UNITS = r"\d ?(?:°?C|W|[MG]Hz)(?!\w)|\d %,|\d MiB ?[,|]|, \d+ (?:%|MiB)|\dMiB +\|"
# Where a size or a share says how far the work has come.
TRANSFERS = r"""(?ix)(?<![a-z])(?:(?:down|up)?load(?:ing|ed)|download|upload|cop(?:y|ying|ied)|writ(?:ing|ten)|wrote
    |sav(?:ing|ed)|process(?:ing|ed)|transferr\w+|progress|complete\w*|done|test(?:ing|ed))(?![a-z])|%\|"""
RATES = rf"(?:{_N}|\?)\ ?[a-zA-Z]{{0,10}}/(?:s|sec|it|step|batch|min)\b"

# Whole lines in which no number is news, but for COUNTERS.
WAITS = r"""(?ix)(?<![\w/-])(?:
      (?:a?waiting|waited)(?!:\ \d)|wait\ for|retrying|polling|(?:re)?connecting|sleeping|heart-?beat|keep-?alive
    | still\ (?:running|alive|here|working|pending|\w+ing)|alive|not\ (?:yet\ )?(?:ready|available|up)|not\ yet
    | health(?:\ ?check|y)?|connection\ refused|trying\ again|will\ retry|no\ available\ shared\ memory
    | status["']?[:=]\ ?["']?(?:pending|queued|waiting)
    )(?![\w/]|\.py)"""
# ... or the server's side of a poll.
POLLS = r"""(?x)\b(?:GET|HEAD)\ (?:\w+://[^/\s]+)?/(?:\S*/)?(?:health\w*|ready\w*|live\w*|ping|status|metrics|models)?
    /?(?:[?\s"]|$)"""
# Lines that a monitor prints whole: top, mpstat, uptime.
MONITOR_LINES = r"^(?:top - |Tasks:|%Cpu|[KMG]iB (?:Mem|Swap)|Mem:|Swap:)|load average"
# Headers under which rows of bare numbers are readings: vmstat, top and ps, iostat and sar, dmon, *-smi.
MONITOR_HEADERS = r"""(?x)\bswpd\ +free\b|\bPID\b.*%(?:CPU|MEM)|%(?:idle|util)\b|\bkB_read/s|\bpwr\ +g?temp\b
    |\b(?:utilization|memory|temperature|power)\.(?:gpu|aip|used|free|draw)\b|\bSCLK\ +MCLK\b|\bMEM\ USAGE\b"""

# Output: what says that work goes on

COUNTERS = rf"""(?ix)
      (?<![a-z])(?:step|iter|iteration|epoch|batch|sample|episode|shard|chunk|layer|loss
                  |processed|completed|finished|done|passed|remaining|left)s?{_IS}\d[\d.]*(?:e-?\d+)?
    | (?<![\w.])\d+(?:\ ?(?:/|of)\ ?\d+)?\ (?:[a-z]+\ )?
      (?:done|ready|complete|completed|finished|processed|passed|remaining|left|pending|joined)\b
    | (?<=for\ )\d+(?=\ (?:more\ )?(?!sec|min|hour|ms\b)[a-z]{{2,}}s\b)
    | (?<![\w.])\d[\d.]*%(?=\ ?(?:\||done|complete))
"""
# Numbers that only rise within a round of work, so that a later round counts although its lines are known.
POSITIONS = r"""(?ix)(?:(?<=step)|(?<=iter)|(?<=iteration)|(?<=epoch)|(?<=batch))["':=\ ]{0,8}\d+
    |(?<![\d.])\d+(?=\ ?(?:/|of\ )\ ?\d|%|it\b)|^\d+$"""
BARS = r"[|\[][^|\[\]]{0,200}[|\]]"
# A time that a finished piece of work took is a result, not a clock.
TIMINGS = r"""(?ix)\b(?:took|latency|(?:done|finished|completed|passed|ok)\ in|time\ per
    |per\ (?:iter|step|batch|call)\w*|(?:step|iter|iteration|batch|forward|backward)[_\ ]time)\b"""
TEST_DOTS = r"[.FEsxX]+(?: +\[ *\d+%\])?"
GROWING_BAR = r"[.FEsxX#=*+>\u2580-\u25a0\u2501 -]+"
TEST_RESULTS = r"""(?x)::\S.*\ (?:PASSED|FAILED|SKIPPED|XFAIL|XPASS)\b|\b(?:PASSED|FAILED|SKIPPED)\ \S+::
    |^test\S*\ .*\.\.\.\ (?:ok|FAIL|ERROR|skipped)|^\[\ +(?:OK|FAILED)\ +\]\ \w|\bTest\ +\#\d+:.*(?:Passed|Failed)"""
TEST_NAMES = r"""(?x)(?<![\w./-])([\w./-]+\.py::\S+)|^\[\ RUN\ +\]\ (\S+)|^\ *Start\ +\d+:\ (\S+)
    |^(test\w*\ \([\w.]+\))\ \.\.\."""

_OUTCOME = r"\d+ (?:subtests? )?(?:passed|failed|skipped|deselected|xfailed|xpassed|warnings?|errors?|rerun)"
SUMMARIES = "|".join(
    (
        rf"^=* ?(?:{_OUTCOME}(?:, {_OUTCOME})*|no tests ran) in [\d.]+ ?s(?:econds)?(?: \([\d:]+\))? ?=*$",  # pytest
        r"^Ran \d+ tests? in [\d.]+s$",  # unittest
        r"^\d+% tests passed, \d+ tests? failed out of \d+",  # ctest
        r"^\[  (?:PASSED|FAILED)  \] \d+ tests?\b",  # GoogleTest
        r"^test result: (?:ok|FAILED)\. \d+ passed",  # cargo
    )
)
SUMMARY_ENDINGS = r"^(?:OK|FAILED)(?: \(.*\))?$"  # unittest's result, two lines below its count
# What follows a summary without being new work.
EPILOGUES = r"""(?x)(?i:warn)|^\s|^Exception\ ignored|^Traceback\ |^\w+(?:Error|Exception)\b|leaked|^-+\ Logging\ error
    |^Total\ Test\ time|^The\ following\ tests|^Errors\ while\ running|^Label\ Time\ Summary|\ sec\*proc\b
    |^\[\ \ (?:FAILED|SKIPPED)\ |destroy_process_group"""

# Processes

SHELLS = frozenset(("sh", "bash", "dash", "ash", "zsh", "ksh", "ci-matrix-sh"))
# Clients of work that runs elsewhere: under a daemon, in a container or on another machine.
REMOTE_CLIENTS = r"""(?x)(?:docker(?:-compose|-buildx)?|podman(?:-remote)?|nerdctl|ctr|crictl|buildctl|kubectl|oc|helm
    |ssh|pdsh|mosh|srun|salloc|sbatch|qsub|qrsh|bsub|jsrun|flux|ray|sky|modal|gcloud|systemd-run
    |bazel|bazelisk|buck2|gradlew?|sccache|distcc|icecc|nix|nix-build|adb)"""
FILTERS = frozenset(("tee", "cat", "ts"))  # they write what another process said
PYTHONS = r"(?:lib)?(?:python|pypy)[\d.]*[a-z]?(?:\.so[\d.]*)?"
RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID", "LOCAL_RANK")

# Stacks, matched against FILE:FUNCTION

# Waits for a peer, which burn a core without working. A wait for the device is not one: the kernel may be long.
KNOWN_WAITS = r"""(?x)/distributed_c10d\.py:|/distributed/rendezvous\.py:|/file_baton\.py:wait$
    |/shm_broadcast\.py:acquire_(?:read|write)$|/filelock/\w+\.py:acquire$
    |:_?(?:\w*barrier|all_?reduce|all_?gather\w*|reduce_scatter\w*|all_?to_?all\w*|init_process_group)$"""
EXIT_WAITS = r"/threading\.py:_shutdown$|/multiprocessing/util\.py:_exit_function$"
RANK_SPAWNERS = r"/torch/multiprocessing/spawn\.py:_wrap$"
LIBRARY_FILES = r"/(?:site|dist)-packages/|/lib(?:64)?/python[\d.]+t?/|^<(?:frozen|string)|/bin/[\w-]+$"

# Secrets

SECRET_NAMES = (
    r"(?i)(?:^|_)(?:\w*TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|(?:API|ACCESS|PRIVATE)?KEY|PAT)$"
)
# A group named `keep` says what the secret is, and stays.
TOKEN_SHAPES = (
    r"\b(?:gh[pousr]_|github_pat_|hf_|glpat-|npm_|pypi-|sk-|xox[a-z]-|nvapi-|dckr_pat_|wandb_v1_|AIza)[\w.-]{16,}",
    r"\b(?:AKIA|ASIA)[0-9A-Z]{16}\b",
    r"(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]{0,20}PRIVATE KEY-----|\Z)",
    r"(?P<keep>://[^\s:/@]{0,200}:)[^\s/@]{1,500}(?=@)",
    r"(?i)(?P<keep>\bBearer +|\bAuthorization[\"']?: ?[\"']?\w{1,10} +)[\w.~+/=-]{8,}",
    r"""(?i)(?P<keep>(?:token|secret|passw(?:or)?d|(?:api|access|secret|private)[-_]?key|signature|[?&]sig)"""
    r"""["']?(?: ?= ?|: ?)["']?)[^\s"'&,:]{6,}""",
    r"(?i)(?P<keep>(?<!\S)--[\w-]{0,30}(?:token|secret|password|key) )[^\s-]\S*",
)
