"""Parses a bash script with tree-sitter, and reduces its tree to the few kinds of node that `shell` follows."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from ci_matrix.project.workflow_syntax import replace_expressions

_BASH = Language(tree_sitter_bash.language())

# The parser's recovery from errors takes quadratic time: in pipelines, and where it reads the text again and again.
# These limits are counts, and not times, so that every machine gives the same verdict.
_MOST_PIPES = 3000
_CHUNK = 256
_MOST_READINGS = 100  # of the whole text; real scripts need three

_EXPANSIONS = ("simple_expansion", "expansion", "command_substitution", "arithmetic_expansion")
_REDIRECTS = ("file_redirect", "heredoc_redirect", "herestring_redirect")
_CLOSING_WORDS = ("then", "elif", "else", "fi", "do", "done", "esac")
_BARE_ESCAPE, _QUOTED_ESCAPE = re.compile(r"\\(?:\n|(.))"), re.compile(r'\\(?:\n|([$`"\\]))')


@dataclass(frozen=True)
class Text:
    text: str
    is_quoted: bool = False


@dataclass(frozen=True)
class Variable:
    """`$NAME`, or one like `${NAME[INDEX]:-OPERAND}`."""

    typed: str
    is_quoted: bool
    name: str
    index: str = ""
    operator: str = ""  # `length` stands for `${#NAME}`
    operands: tuple[Word, ...] = ()


@dataclass(frozen=True)
class Substitution:
    """`$(COMMANDS)`, or `$((ARITHMETIC))`."""

    typed: str
    is_quoted: bool
    body: Block | Command  # a single command is the `((` of arithmetic


Word = tuple[Text | Variable | Substitution, ...]


class Statement:
    """Anything that can stand where a command can."""


@dataclass(eq=False)
class Assignment:
    name: str
    value: Word
    items: Sequence[Word] | None = None  # of an array
    appends: bool = False


@dataclass(eq=False)
class Command(Statement):
    """A simple command. A test such as `[[`, a `((` and a declaration such as `export` are commands too."""

    words: Sequence[Word]
    assignments: Sequence[Assignment] = ()


@dataclass(eq=False)
class Block(Statement):
    statements: Sequence[Statement]


@dataclass(eq=False)
class Subshells(Statement):
    """The parts of a pipeline, or a single one for `( )` and `&`."""

    parts: Sequence[Statement]


@dataclass(eq=False)
class Chain(Statement):
    first: Statement
    rest: Sequence[tuple[str, Statement]]  # each after its `&&` or `||`


@dataclass(eq=False)
class If(Statement):
    test: Statement
    then: Statement
    otherwise: Statement


@dataclass(eq=False)
class Case(Statement):
    subject: Word
    arms: Sequence[tuple[Sequence[Word], Statement]]  # patterns, and what runs if one matches


@dataclass(eq=False)
class For(Statement):
    name: str
    values: Sequence[Word]
    body: Block


@dataclass(eq=False)
class While(Statement):
    test: Statement
    body: Statement


@dataclass(eq=False)
class Function(Statement):
    name: str
    body: Statement


@dataclass(eq=False)
class Redirected(Statement):
    body: Statement
    input_text: Word | None = None  # a here-document or a here-string
    input_file: Word | None = None
    output_file: Word | None = None
    appends: bool = False


NOTHING = Block(())
_UNKNOWN_WORD: Word = (Text("$?"),)


@lru_cache(maxsize=4096)  # each row of a matrix has the same scripts
def parse_script(text: str) -> tuple[Block, bool]:
    """Returns the statements that could be made out, and whether that is the whole script.

    A script that is nested too deeply raises RecursionError.
    """
    text += "\n"
    reducer = _Reducer(text, _masked(text))
    root = reducer.parse()
    return reducer.block(root.children if root else ()), reducer.is_understood


def _masked(text: str) -> str:
    """Returns the script as the parser is to see it. Its length stays, so nodes' positions hold for the text as typed.

    GitHub's `${{ }}` is not bash, and is shown as a variable. The parser's scanner can crash on characters outside
    ASCII, and takes a line that starts with a backslash for a part of the line before.
    """
    shown = replace_expressions(text, lambda inside: "${" + "_" * (len(inside) + 2) + "}")
    return re.sub(r"[^\x01-\x7f]|(?<=\n)\\(?=\w)", "_", shown)


class _Reducer:
    """Turns tree-sitter's nodes into statements and words."""

    def __init__(self, text: str, masked: str) -> None:
        self._text, self._masked = text, masked
        self.is_understood = True

    def parse(self) -> Node | None:
        """Returns the tree's root, or None if the parser would take too long."""
        data = self._masked.encode()
        chunks_left = _MOST_READINGS * (len(data) // _CHUNK + 100)

        def read(offset: int, _: object) -> bytes:
            nonlocal chunks_left
            chunks_left -= 1
            return data[offset : offset + _CHUNK] if chunks_left > 0 else b""

        root = Parser(_BASH).parse(read).root_node if data.count(b"|") <= _MOST_PIPES else None
        if chunks_left <= 0:
            root = None
        self.is_understood = root is not None and not root.has_error
        return root

    def _typed(self, node: Node) -> str:
        return self._text[node.start_byte : node.end_byte]

    # Statements

    def block(self, nodes: Iterable[Node]) -> Block:
        statements: list[Statement] = []
        for node in nodes:
            if node.type == "&" and statements:
                statements[-1] = Subshells([statements[-1]])
            elif node.is_named and node.type != "comment":
                statements.append(self._chain(node))
        return Block(statements)

    def _chain(self, node: Node) -> Statement:
        """Returns one statement, with bash's precedence: `|` binds most closely, then `!`, then `&&` and `||`."""
        links: list[tuple[str, Statement]] = []
        operator, is_negated = "", False
        parts: list[Statement] = []
        for item in [*self._flattened(node), "&&"]:
            if isinstance(item, Statement):
                parts.append(item)
            elif item == "!":
                is_negated = not is_negated
            elif item in ("&&", "||"):
                link = parts[0] if len(parts) == 1 else Subshells(parts)
                links.append((operator, _negated(link) if is_negated else link))
                operator, is_negated, parts = item, False, []
        return Chain(links[0][1], links[1:]) if len(links) > 1 else links[0][1]

    def _flattened(self, root: Node) -> list[Statement | str]:
        """Returns commands and the operators between them, in order.

        tree-sitter hangs a redirection on all that comes before it, and what follows a here-document's marker on that.
        """
        items: list[Statement | str] = []
        stack: list[Node | list[Node]] = [root]
        while stack:
            node = stack.pop()
            if isinstance(node, list):
                last = items.pop() if items else NOTHING
                items.append(self._redirected(last if isinstance(last, Statement) else NOTHING, node))
            elif node.type == "redirected_statement":
                redirects = [child for child in node.children if child.type in _REDIRECTS]
                stack += reversed([part for redirect in redirects for part in _after_heredoc(redirect)])
                stack += [redirects, *node.children_by_field_name("body")]
            elif node.type in ("list", "pipeline", "negated_command"):
                stack += reversed(node.children)
            elif not node.is_named:
                items.append(node.type)
            elif node.type != "comment":
                items.append(self._statement(node))
        return items

    def _statement(self, node: Node) -> Statement:
        match node.type:
            case "command" | "unset_command" | "declaration_command":
                return self._command(node)
            case "variable_assignment" | "variable_assignments":
                return Command((), self._assignments([node, *node.children]))
            case "test_command" | "compound_statement" if node.children[0].type == "((":
                return self._arithmetic(node.children[1:-1])
            case "test_command":
                return Command(self._words(_operands_and_operators(node.children)))
            case "subshell":
                return Subshells([self.block(node.children)])
            case "compound_statement" | "do_group" | "ERROR":
                return self.block(node.children)
            case "function_definition":
                body = self._redirected(self._field(node, "body"), node.children_by_field_name("redirect"))
                return Function("".join(map(self._typed, node.children_by_field_name("name"))), body)
            case "file_redirect":  # `$(< FILE)`
                return self._redirected(Command([(Text("cat"),)]), [node])
        return self._control(node)

    def _control(self, node: Node) -> Statement:
        match node.type:
            case "if_statement":
                return self._if(node)
            case "case_statement":
                return self._case(node)
            case "for_statement" | "c_style_for_statement":
                return self._for(node)
            case "while_statement":
                test = self._field(node, "condition")
                return While(_negated(test) if node.children[0].type == "until" else test, self._field(node, "body"))
        self.is_understood = False
        return NOTHING

    def _field(self, node: Node, name: str) -> Block:
        return self.block(node.children_by_field_name(name))

    def _command(self, node: Node) -> Statement:
        if subshells := [child for child in node.children if child.type == "subshell"]:  # `time (...)`
            self.is_understood &= self._typed(node.children[0]) == "time"
            return self.block(subshells)
        words = self._words(child for child in node.children if child.type not in ("variable_assignment", *_REDIRECTS))
        self.is_understood &= self._typed(node) not in _CLOSING_WORDS
        command = Command(words, self._assignments(node.children))
        return self._redirected(command, [child for child in node.children if child.type in _REDIRECTS])

    def _assignments(self, nodes: Iterable[Node]) -> list[Assignment]:
        return [self._assignment(node) for node in nodes if node.type == "variable_assignment"]

    def _assignment(self, node: Node) -> Assignment:
        target, sign, *value = node.children
        name, is_item, _ = self._typed(target).partition("[")
        if is_item:
            return Assignment(name, (Text(f"${name}"),))
        if value and value[0].type == "array":
            return Assignment(name, (), self._words(value[0].named_children), sign.type == "+=")
        return Assignment(name, self._word(value), None, sign.type == "+=")

    def _if(self, node: Node) -> Statement:
        otherwise: Statement = NOTHING
        clauses = [child for child in node.children if child.type in ("elif_clause", "else_clause")]
        for clause in reversed([node, *clauses]):
            own = [child for child in clause.children if child.type not in ("elif_clause", "else_clause")]
            then = next((index for index, child in enumerate(own) if child.type == "then"), 0)
            body = self.block(own[then:])
            otherwise = If(self.block(own[:then]), body, otherwise) if then else body
        return otherwise

    def _case(self, node: Node) -> Case:
        arms = []
        for item in (child for child in node.children if child.type == "case_item"):
            start = next((index for index, child in enumerate(item.children) if child.type == ")"), 0)
            self.is_understood &= item.children[-1].type not in (";&", ";;&")
            arms.append((self._words(item.children_by_field_name("value")), self.block(item.children[start:])))
        return Case(self._word(node.children_by_field_name("value")), arms)

    def _for(self, node: Node) -> Statement:
        body = self.block(each for group in node.children_by_field_name("body") for each in group.children)
        if node.type == "c_style_for_statement":  # it is not counted, and so is like a loop over unknown values
            return Block([self._arithmetic(node.children_by_field_name("update")), For("_", [_UNKNOWN_WORD], body)])
        name = "".join(map(self._typed, node.children_by_field_name("variable")))
        return For(name, self._words(node.children_by_field_name("value")) or [(Variable("$@", True, "@"),)], body)

    def _arithmetic(self, nodes: Iterable[Node]) -> Command:
        return Command([(Text("(("),), *(self._word([each]) for each in _operands_and_operators(nodes))])

    # Redirections

    def _redirected(self, body: Statement, redirects: Sequence[Node]) -> Statement:
        if not redirects:
            return body
        result = Redirected(body)
        arguments: list[Word] = []  # tree-sitter takes the arguments after a redirection for a part of it
        inner = [child for redirect in redirects for child in redirect.children if child.type in _REDIRECTS]
        for redirect in (*redirects, *inner):
            if redirect.type == "heredoc_redirect":
                result.input_text = self._heredoc(redirect)
                arguments += self._words(redirect.children_by_field_name("argument"))
            elif redirect.type == "herestring_redirect":
                result.input_text = (*self._word(redirect.named_children[-1:]), Text("\n"))
            else:
                target, *more = self._words(redirect.children_by_field_name("destination")) or [()]
                arguments += more
                self._redirect_file(result, redirect, target)
        if isinstance(body, Command):
            result.body = replace(body, words=[*body.words, *arguments])
        return result

    def _redirect_file(self, result: Redirected, redirect: Node, target: Word) -> None:
        descriptor = "".join(map(self._typed, redirect.children_by_field_name("descriptor")))
        sign = next((child.type for child in redirect.children if not child.is_named), "")
        if sign == "<" and descriptor in ("", "0"):
            result.input_file = target
        elif sign in (">", ">>", ">|", "&>", "&>>", ">&") and descriptor in ("", "1"):
            result.output_file = (Text("/dev/stderr"),) if sign == ">&" else target
            result.appends = sign.endswith(">>")

    def _heredoc(self, redirect: Node) -> Word:
        parts = {child.type: child for child in redirect.children}
        if not {"heredoc_start", "heredoc_body", "heredoc_end"} <= parts.keys():
            return _UNKNOWN_WORD
        start = self._text.rfind("\n", 0, parts["heredoc_body"].start_byte) + 1
        end = self._text.rfind("\n", 0, parts["heredoc_end"].start_byte) + 1
        text, masked = self._text[start:end], self._masked[start:end]
        if "<<-" in parts:
            text, masked = (re.sub(r"(?m)^\t+", "", each) for each in (text, masked))
        if re.search(r"""['"\\]""", self._typed(parts["heredoc_start"])) or not re.search(r"[$`\\]", text):
            return (Text(text, True),)
        # tree-sitter misses the expansions of an indented line, so the body is parsed again, as a quoted string.
        reducer = _Reducer(f'"{text}"', '"{}"'.format(masked.replace('"', "_")))
        node = reducer.parse()
        while node and node.children and node.type != "string":
            node = node.children[0]
        is_whole = node and reducer.is_understood and node.end_byte == len(text) + 2
        return reducer._word([node]) if node and is_whole else (Text(text, True),)

    # Words

    def _words(self, nodes: Iterable[Node]) -> list[Word]:
        """Returns a word for each run of nodes that touch, or that only a continued line parts."""
        runs: list[list[Node]] = []
        for node in (each for each in nodes if each.type != "comment"):
            if runs and self._text[runs[-1][-1].end_byte : node.start_byte] in ("", "\\\n"):
                runs[-1].append(node)
            else:
                runs.append([node])
        return [self._word(run) for run in runs]

    def _word(self, nodes: Iterable[Node]) -> Word:
        return tuple(part for node in nodes for part in self._parts(node))

    def _parts(self, node: Node) -> Iterable[Text | Variable | Substitution]:
        typed = self._typed(node)
        if node.type in ("concatenation", "command_name"):
            return self._word(node.children)
        if node.type == "string":
            return self._string(node)
        if node.type == "raw_string":
            return [Text(typed[1:-1], True)]
        if node.type == "ansi_c_string":
            return [Text(typed[2:-1].replace("\\n", "\n").replace("\\t", "\t"), True)]
        if node.type == "process_substitution":  # it gives a file's name, and not its commands' output
            return [Substitution(typed, True, Block([self.block(node.children), Command([_UNKNOWN_WORD])]))]
        if node.type in _EXPANSIONS:
            return self._expansion(node, is_quoted=False)
        return [Text(_BARE_ESCAPE.sub(r"\1", typed) if "\\" in typed else typed)]

    def _string(self, node: Node) -> Iterator[Text | Variable | Substitution]:
        position = node.start_byte + self._typed(node).find('"') + 1
        expansions = [child for child in node.children if child.type in _EXPANSIONS]
        for child in expansions:
            start = child.end_byte - len(self._typed(child).lstrip())  # its node takes in the spaces before it
            if start > position:
                yield Text(_QUOTED_ESCAPE.sub(r"\1", self._text[position:start]), True)
            yield from self._expansion(child, is_quoted=True)
            position = child.end_byte
        if position < node.end_byte - 1 or not expansions:
            yield Text(_QUOTED_ESCAPE.sub(r"\1", self._text[position : node.end_byte - 1]), True)

    def _expansion(self, node: Node, *, is_quoted: bool) -> list[Text | Variable | Substitution]:
        typed = self._typed(node).lstrip()
        if typed.startswith("${{"):
            return [Text(typed, is_quoted)]
        if node.type == "command_substitution":
            return [Substitution(typed, is_quoted, self.block(node.children))]
        if node.type == "arithmetic_expansion":
            return [Substitution(typed, is_quoted, self._arithmetic(node.children[1:-1]))]
        if node.type == "expansion":
            return [self._braced_variable(node, typed, is_quoted)]
        if typed[1:2].isdigit() and typed[2:]:  # `$10` is `$1` and a zero
            return [Variable(typed[:2], is_quoted, typed[1]), Text(typed[2:], is_quoted)]
        return [Variable(typed, is_quoted, typed[1:])]

    def _braced_variable(self, node: Node, typed: str, is_quoted: bool) -> Text | Variable:
        inside = node.children[1:-1]
        is_length = len(inside) == 2 and inside[0].type == "#"
        subject, *rest = inside[1:] if is_length else inside or [node]
        if subject.type not in ("variable_name", "special_variable_name", "subscript"):
            return Text(typed, is_quoted)
        name, _, index = self._typed(subject).removesuffix("]").partition("[")
        operands: list[list[Node]] = []
        for child in rest:
            if not operands or (not child.is_named and child.type in ("/", ":")):
                operands.append([])
            else:
                operands[-1].append(child)
        operator = "length" if is_length else rest[0].type if rest else ""
        return Variable(typed, is_quoted, name, index, operator, tuple(map(self._word, operands)))


def _after_heredoc(redirect: Node) -> list[Node]:
    """Returns what follows a here-document's marker on its line, such as `| sh` or `&& make`."""
    if redirect.type != "heredoc_redirect":
        return []
    chained = [*redirect.children_by_field_name("operator"), *redirect.children_by_field_name("right")]
    return chained or [child for child in redirect.children if child.type == "pipeline"]


def _negated(statement: Statement) -> If:
    return If(statement, Command([(Text("false"),)]), NOTHING)


def _operands_and_operators(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yields the words of a test in order. tree-sitter's own grouping of them is not that of `[`."""
    for node in nodes:
        if node.type.endswith("_expression"):
            yield from _operands_and_operators(node.children)
        else:
            yield node
