"""What an auditor may rely on, checked on the module's syntax tree.

Each check returns its breaches as text, and each is also run on a module with one planted.
The checks catch mistakes. They are no sandbox: Python can always be made to hide a name.
"""

import ast
import inspect
import re
import symtable
import textwrap
from typing import NamedTuple

import pytest
from harness import MODULE

import filemanager_mcp as fm

SOURCE = MODULE.read_text(encoding="utf-8")
BANNER = re.compile(r"(?m)^# =+\n# (\d+)\. (.+)\n(?:# .+\n)+?# =+\n")
BANNERS = [*BANNER.finditer(SOURCE)]
CORE = ("Gate", "Documents")
CORE_HELPERS = {"Secrets", "Cells", "Patterns", "Plumbing"}  # later, but the core may call them
ADMIN_SECTIONS = {"Runtime", "Config", "Command line"}  # no handler can name what is in them
HANDLER_SECTIONS = {"Compare", "Blog", "Browsing", "Reading", "Tools"}

# ---- What the process may do ---------------------------------------------------------

ALLOWED_IMPORTS = {
    *("__future__", "argparse", "array", "base64", "bisect", "codecs", "collections"),
    *("collections.abc", "contextlib", "copy", "csv", "ctypes", "dataclasses", "datetime"),
    "difflib",
    *(
        "email.utils",
        "encodings.aliases",
        "fnmatch",
        "string",
        "enum",
        "errno",
        "functools",
        "hashlib",
        "heapq",
        "hmac",
        "html",
    ),
    *("http", "http.server", "importlib.util", "io", "ipaddress", "itertools", "json", "math"),
    *("msvcrt", "operator", "os", "pyexpat", "queue", "re", "select", "signal", "socket"),
    *("socketserver", "sqlite3", "ssl", "stat", "struct", "sys", "threading", "time", "tomllib"),
    *("traceback", "typing", "unicodedata", "urllib.parse", "warnings", "weakref"),
    *("xml.parsers", "zlib"),
}
# Reached only by their full names, so that the checks below see every use.
NEVER_RENAMED = {
    "os",
    "io",
    "sys",
    "ctypes",
    "socket",
    "codecs",
    "importlib.util",
    "sqlite3",
    "yaml",
}

RUNS_CODE = re.compile(
    r"""eval | exec | compile | __import__ | breakpoint | input | __builtins__ | sys\.modules
      | os\.(system|popen|exec.*|spawn.*|posix_spawn.*|fork.*|startfile|kill.*)
      | importlib\.(?!util(\.find_spec)?$)[\w.]+
      | yaml\.(?!(parse|C?BaseLoader|YAMLError|__with_libyaml__|\w+Event)$)\w+
      | .*\.(enable_)?load_extension""",
    re.VERBOSE,
)
CHANGES_FILES = re.compile(
    r"""os\.(remove.*|unlink|rename.*|replace|mkdir|makedirs|rmdir|[fl]?ch(mod|own|flags)|link
        |symlink|f?truncate|utime|mkfifo|mknod|setxattr|pwritev?|writev|sendfile|fdopen)
      | codecs\.open | io\.(open|FileIO)""",
    re.VERBOSE,
)
CONNECTS = re.compile(r"(.*\.)?(connect|connect_ex|create_connection|sendto|sendmsg)")
WRITE_FLAG = re.compile(r"(os\.)?O_(WRONLY|RDWR|APPEND|CREAT|TRUNC|TMPFILE)")
WRITERS = {"write_some"}  # to stdout, stderr and the audit log
C_FUNCTIONS = {"syscall", "prctl", "fstatfs", "inotify_init1", "inotify_add_watch", "malloc_trim"}

# ---- What only the core may do -------------------------------------------------------

OPENS = re.compile(r"open|os\.(open|dup2?|p?readv?|listdir|scandir|f?walk|readlink)")
# None of these opens a project's file.
OTHER_OPENERS = {
    "enter_landlock",  # the roots, with O_PATH
    "Watcher",  # inotify and the mount table
    "AuditLog",
    "read_settings_file",
    "fill_standard_descriptors",
}
LOOKS_AT_PATHS = re.compile(r"os\.(l?stat|access|getcwd|path\.\w+)")

# The names with a leading _ that are Python's own, and lead to no object's insides.
PUBLIC_UNDERSCORED = {
    *("_replace", "_asdict", "_fields", "_make", "__name__", "__file__", "__init__", "__exit__"),
    *("__eq__", "__len__", "__or__", "__contains__", "__getitem__", "__with_libyaml__"),
}
LOOKS_INSIDE = re.compile(
    r"vars|globals|locals|.*\.((gi|tb)_frame|f_locals|attrgetter|methodcaller|Formatter|format_map)"
)
FILLS_TEMPLATES = {"say"}  # "{file._data}".format(…) would reach inside; its templates are fixed
# These hold real paths or keys.
PROCESS_FACTS = re.compile(r"os\.(environb?|getenvb?)|sys\.((orig_)?argv|path|executable)|__file__")
PRIVATE_USES = {
    ("reason_for", "hidden._verdict"),  # the admin is told why a path is hidden
    ("run_and_exit", "os._exit"),  # a public function, despite its name
}
READS_RE_INSIDE = {"parse_regex"}  # the parser of the re module has no public name
# These take an attribute's name from a table of settings, or pass it on to a pattern.
NAMES_FROM_TABLES = {"describe_project", "review_post", "LazyRegex"}
OPEN_TO_SUBCLASSING = {"Observer", "Refusal"}
COUNTS_LINES = {"RECENT_COUNTS", "total_lines"}  # they keep a number, and masking changes none
EMPTY_CONTAINER = re.compile(r"\{\}|\[\]|(dict|list|set|deque|Counter)\(\)")
# Their patterns are constants under a name, or are made of such.
NAMES_FIXED_PATTERNS = {"SearchReply", "Argument", "with_lookalikes"}

# Who else may make one of the core's objects. The index and the admin hold whole projects.
MAKERS = {
    "Document": set(),
    "CleanLayout": set(),
    "Project": {"Config"},
    "Root": {"Config"},
    "Policy": {"Config"},
    "Grant": {"Runtime", "Command line"},
    "Files": {"Index", "Runtime", "Command line"},
}
# These hand a Project on to Files, and read only its profile.
PROJECT_CARRIERS = {"Catalog", "Index", "Indexes", "SharedResources"}
PROJECT_TYPES = re.compile(r"Project|Root|Policy")
PROJECT_FIELDS = re.compile(r".*\.(real_path|own_paths|policy|mask_secrets|virtual)")
FIELD_OF_A_PROJECT = re.compile(r"(self\._)?project\.(?!profile\b)\w+")
NAMES_IN_MEMORY = re.compile(r"Catalog|Selection|(?!select(or)?\.).*\.select")


class Statement(NamedTuple):
    """A top-level statement of the module."""

    node: ast.stmt
    section: str
    number: int
    name: str  # of what it defines, if that is one thing
    names: list  # each name, attribute and call() in it, in dotted form
    nodes: list  # all that it is made of


def statements(source):
    starts = [(0, 0, "")]
    for banner in BANNER.finditer(source):
        starts.append((source.count("\n", 0, banner.start()), int(banner[1]), banner[2]))
    for node in ast.parse(source).body:
        _, number, section = max(start for start in starts if start[0] < node.lineno)
        target = getattr(node, "targets", [getattr(node, "target", None)])[0]
        name = getattr(node, "name", getattr(target, "id", ""))
        inner = [*ast.walk(node)]
        names = [*dict.fromkeys(filter(None, map(dotted, inner)))]
        yield Statement(node, section, number, name, names, inner)


def dotted(node):
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    if isinstance(node, ast.Call):
        return f"{dotted(node.func)}()"
    return getattr(node, "id", "")


def uses(module, pattern):
    """Each statement that holds a name, an attribute or a call() that matches, and the match."""
    matches = re.compile(pattern).fullmatch
    return [(s, name) for s in module for name in s.names if matches(name)]


def nodes(module, kind):
    return [(s, node) for s in module for node in s.nodes if isinstance(node, kind)]


def calls(module, function):
    callers = [statement for statement in module if f"{function}()" in statement.names]
    return [(s, call) for s, call in nodes(callers, ast.Call) if dotted(call.func) == function]


def outside(module, *sections):
    return [statement for statement in module if statement.section not in sections]


def but_for(allowed, found):
    return [(statement, name) for statement, name in found if statement.name not in allowed]


def worded(found):
    return [f"{statement.name} uses {name}" for statement, name in found]


def global_names(node):
    """The module-level names that a statement binds, and those that it reads when it runs."""
    code = ast.parse(ast.unparse(node))
    for inner in ast.walk(code):
        for place in ("annotation", "returns"):
            if getattr(inner, place, None):
                setattr(inner, place, ast.Constant(None))
    top = symtable.symtable(ast.unparse(code), "statement", "exec")
    bound = {s.get_name() for s in top.get_symbols() if s.is_assigned() or s.is_imported()}
    read = set()
    tables = [top]
    for table in tables:
        tables += table.get_children()
        for symbol in table.get_symbols():
            if symbol.is_referenced() and (table is top or symbol.is_global()):
                read.add(symbol.get_name())
    return bound, read


def imports(statement):
    for node in statement.nodes:
        if isinstance(node, ast.Import):
            yield from ((alias.name, bool(alias.asname)) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module, True


# ---- The checks: layout and process --------------------------------------------------


def may_use(user, home):
    return home.number <= user.number or (
        user.section in CORE and home.section in {*CORE, *CORE_HELPERS}
    )


def uses_of_later_sections(module):
    names = [(statement, *global_names(statement.node)) for statement in module]
    homes = {name: statement for statement, bound, _ in reversed(names) for name in bound}
    return [
        f"{statement.name} of {statement.section} uses {name} of {homes[name].section}"
        for statement, _, read in names
        for name in sorted(read & {*homes})
        if not may_use(statement, homes[name])
    ]


def names_defined_twice(module):
    names = [statement.name for statement in module if statement.name]
    return sorted({name for name in names if names.count(name) > 1})


def extra_public_names(module):
    lists = [statement for statement, _ in uses(module, "__all__")]
    if len(lists) != 1:
        return [f"__all__ is named {len(lists)} times"]
    return sorted({*ast.literal_eval(lists[0].node.value)} ^ {"main", "__version__"})


def unlisted_imports(module):
    return [
        f"{statement.name or 'the module'} imports {name}"
        for statement in module
        for name, is_renamed in imports(statement)
        if (is_renamed and name in NEVER_RENAMED)
        or not (name in ALLOWED_IMPORTS or (name, statement.name) == ("yaml", "YamlTree"))
    ]


def ways_to_run_code(module):
    found = uses(module, RUNS_CODE)
    for statement, name in uses(module, r"(libc|ctypes\.CDLL)\(\)\.\w+"):
        if name.rpartition(".")[2] not in C_FUNCTIONS:
            found.append((statement, name))
    return worded(found)


def ways_to_connect(module):
    found = [use for use in uses(module, CONNECTS) if use[1] != "sqlite3.connect"]
    for statement, call in calls(module, "sqlite3.connect"):
        if ast.unparse(call.args[0]) != "':memory:'":
            found.append((statement, "a database on disk"))
    return worded(found)


def ways_to_write(module):
    found = uses(module, CHANGES_FILES) + but_for(WRITERS, uses(module, r"os\.write"))
    flags = uses(module, f"{WRITE_FLAG.pattern}|WRITE_FLAGS")  # what the audit hook looks for
    found += but_for({"AuditLog", "WRITE_FLAGS", "refuse_changes"}, flags)
    for statement, constant in nodes(module, ast.Constant):
        if WRITE_FLAG.fullmatch(str(constant.value)):
            found.append((statement, constant.value))
    for statement, call in calls(module, "open"):
        modes = call.args[1:2] + [k.value for k in call.keywords if k.arg in ("mode", None)]
        if any(getattr(mode, "value", None) not in ("r", "rb") for mode in modes):
            found.append((statement, "a mode other than r"))
    return worded(found)


# ---- The checks: the core is sealed --------------------------------------------------


def is_private(name):
    return name.startswith("_") and name not in PUBLIC_UNDERSCORED


def private_attributes(module):
    """An object's private parts are named only through self, so the core's only in the core."""
    for statement, name in uses(module, r".*\._\w*"):
        owner, _, attribute = name.rpartition(".")
        is_own = owner in ("self", "super()") and not attribute.startswith("__")
        if is_private(attribute) and not is_own and (statement.name, name) not in PRIVATE_USES:
            yield statement, name


def attributes_by_name(module):
    for function in ("getattr", "setattr"):
        for statement, call in calls(module, function):
            name = call.args[1]
            if isinstance(name, ast.Constant):
                is_allowed = not is_private(name.value)
            else:
                is_allowed = (
                    statement.section in ADMIN_SECTIONS or statement.name in NAMES_FROM_TABLES
                )
            if not is_allowed:
                yield statement, ast.unparse(call)


def uses_of_private_parts(module):
    core = {statement.name for statement in module if statement.section in CORE}
    rest = outside(module, *CORE)
    found = [use for use in uses(rest, r"_\w+") if use[1] in core]
    found += [*private_attributes(rest), *attributes_by_name(rest)]
    found += but_for(READS_RE_INSIDE, uses(rest, LOOKS_INSIDE))
    found += but_for(FILLS_TEMPLATES, uses(rest, r"(?!.*(self|spec)\.format$).*\.format"))
    for statement, definition in nodes(rest, ast.ClassDef):
        for base in map(dotted, definition.bases):
            if base in core - OPEN_TO_SUBCLASSING - {""}:
                found.append((statement, f"{base} as a base"))
    return worded(found)


def ways_to_the_disk(module):
    rest = outside(module, *CORE)
    found = but_for(OTHER_OPENERS, uses(rest, OPENS))
    found += uses(outside(rest, "Backstops", *ADMIN_SECTIONS), LOOKS_AT_PATHS)
    return worded(found)


def facts_of_the_process(module):
    return worded(uses(outside(module, *ADMIN_SECTIONS), PROCESS_FACTS))


def observers_of_handlers(module):
    return worded(uses(outside(module, *CORE, "Index", "Command line"), "Observer|Watcher"))


def reaches_for_other_calls(module):
    """Neither holds a path or a handle, as tests below show. Nor has a handler any use for them."""
    found = uses(outside(module, "Plumbing"), "LAST_LOGGED")
    return worded(found + uses(outside(module, "Calls"), r".*\.running"))


def memory_between_calls(module):
    """What one key's call keeps could be given to another's, whose project masks or hides more."""
    handlers = [statement for statement in module if statement.section in HANDLER_SECTIONS]
    found = uses(handlers, r"LruCache\(\)|functools\.(lru_)?cache|RECENT_COUNTS")
    found += [(statement, "global") for statement, _ in nodes(handlers, ast.Global)]
    for statement in handlers:
        if EMPTY_CONTAINER.fullmatch(ast.unparse(getattr(statement.node, "value", statement.node))):
            found.append((statement, "a container that outlives the call"))
    found = but_for(COUNTS_LINES, found)
    return worded(found + uses(outside(module, "Calls", "Loading", "Jobs", "Query"), r".*\.kept"))


def patterns_of_clients(module):
    """Nothing can interrupt `re`, so a client's pattern goes through matcher_for."""
    handlers = [statement for statement in module if statement.section in HANDLER_SECTIONS]
    found = [
        (statement, ast.unparse(call))
        for statement, call in nodes(handlers, ast.Call)
        if re.fullmatch(r"re\.(?!escape)\w+|lazy_regex", dotted(call.func))
        and not isinstance(call.args[0], ast.Constant)
    ]
    return worded(but_for(NAMES_FIXED_PATTERNS, found))


def forged_handles(module):
    found = []
    for kind, sections in MAKERS.items():
        found += uses(outside(module, *CORE, *sections), rf"{kind}(\(\)|\.\w+)")
    return worded(found)


def reads_of_a_project(module):
    """mypy --strict makes whatever is handed a Project say so, and the core hands none out."""
    rest = outside(module, *CORE, *ADMIN_SECTIONS)
    carriers = [statement for statement in rest if statement.name in PROJECT_CARRIERS]
    found = but_for(PROJECT_CARRIERS, uses(rest, PROJECT_TYPES))
    found += uses(rest, PROJECT_FIELDS)
    found += uses(carriers, FIELD_OF_A_PROJECT) + uses(carriers, "replace")
    return worded(found)


def unjudged_names(module):
    """Scan judges each name that it takes from the index. Nothing else takes one."""
    return worded(but_for({"Scan"}, uses(outside(module, "Index"), NAMES_IN_MEMORY)))


# ---- The checks: plain statements ----------------------------------------------------


def names_of_bools(module):
    """The arguments, fields and functions whose every annotation in the module is bool."""
    annotated = [(arg.arg, arg.annotation) for _, arg in nodes(module, ast.arg)]
    annotated += [(dotted(a.target), a.annotation) for _, a in nodes(module, ast.AnnAssign)]
    annotated += [(f"{f.name}()", f.returns) for _, f in nodes(module, ast.FunctionDef)]
    others = {name for name, annotation in annotated if annotation and dotted(annotation) != "bool"}
    return {name for name, annotation in annotated if annotation} - others


def is_bool(node, known):
    if isinstance(node, ast.BoolOp):
        return all(is_bool(value, known) for value in node.values)
    if isinstance(node, ast.UnaryOp):
        return isinstance(node.op, ast.Not)
    name = dotted(node).rpartition(".")[2]
    by_name = r"_?(is|has)_\w+(\(\))?|(bool|any|all|isinstance|startswith|endswith)\(\)"
    return isinstance(node, ast.Compare) or name in known or bool(re.fullmatch(by_name, name))


def bools_as_numbers(module):
    known = names_of_bools(module)
    indexed = nodes(module, ast.Subscript)
    operands = [(s, n, n.slice) for s, n in indexed if isinstance(n.value, (ast.Tuple, ast.List))]
    for statement, node in nodes(module, (ast.BinOp, ast.AugAssign)):
        if isinstance(node.op, (ast.Mult, ast.Add, ast.Sub)):
            operands += [(statement, node, side) for side in ast.iter_child_nodes(node)]
    return worded((s, ast.unparse(node)) for s, node, side in operands if is_bool(side, known))


def possessive_groups(module):
    """Debian 12's Python 3.11.2 mishandles them, unless they are written as any_run_of does.

    It gets atomic groups right, and possessive repeats of one character.
    """
    found = []
    for statement, constant in nodes(module, ast.Constant):
        if re.search(r"(?<!\\)\)\s*([*+?]|\{[\d,]+\})\+", str(constant.value)):
            found.append((statement, constant.value))
    return worded(but_for({"any_run_of"}, found))


# ---- Planted breaches ----------------------------------------------------------------


def handler(body):
    return f"def planted(call: Call, path: str) -> str:\n{textwrap.indent(body, '    ')}"


OPENED = "document = call.files.open(split_path(path))\n"
HANDLERS_THAT_REACH_FOR_RAW_BYTES = [
    (uses_of_private_parts, OPENED + "return document._data.decode()"),
    (uses_of_private_parts, OPENED + "return getattr(document, '_data').decode()"),
    (uses_of_private_parts, OPENED + "return getattr(document, '_' + 'data').decode()"),
    (uses_of_private_parts, OPENED + "return str(vars(document))"),
    (uses_of_private_parts, OPENED + "return path.format(file=document)"),
    (uses_of_private_parts, OPENED + "return '{file._data}'.format_map({'file': document})"),
    (uses_of_private_parts, OPENED + "return str(document.__dict__)"),
    (uses_of_private_parts, OPENED + "document._masks = False\nreturn document.text()"),
    (uses_of_private_parts, "with call.files._opened(path) as source:\n    return source.fd"),
    (uses_of_private_parts, "return _read_at(3, 0, 99).decode()"),
    (uses_of_private_parts, "class Raw(Document):\n    def text(self): return self._data"),
    (ways_to_the_disk, "return open(path).read()"),
    (ways_to_the_disk, "return os.read(3, 99).decode()"),
    (forged_handles, "return call.files.read_clean(path, CleanLayout(0, 'utf-8', b''), None)"),
    (forged_handles, "return Files(call.project, call.clock).open(path).text()"),
    (forged_handles, "return Grant([Project('p', (), Policy(('*',)))])"),
]
HANDLERS_THAT_REACH_FOR_A_REAL_PATH = [
    (uses_of_private_parts, "return call.files._project.roots[0].path"),
    (uses_of_private_parts, "return call.caller.grant._projects['p'].roots[0].path"),
    (reads_of_a_project, "return call.files.profile.roots[0].real_path"),
    (reads_of_a_project, "def path_of(root: Root) -> str:\n    return root.path"),
    (facts_of_the_process, "return os.environ['ARTICLES_DIR']"),
    (facts_of_the_process, "return sys.argv[-1]"),
    (reaches_for_other_calls, "return str(LAST_LOGGED)"),
    (reaches_for_other_calls, "return str([other.files for other in call.shared.running])"),
    (ways_to_the_disk, "return os.path.realpath(path)"),
    (ways_to_the_disk, "return os.readlink('/proc/self/fd/3')"),
]
INDEX = "index = call.shared.indexes.index_of(call.files.profile)\n"
HANDLERS_THAT_REACH_FOR_AN_UNJUDGED_NAME = [
    (unjudged_names, INDEX + "return index.select((), (), Glob(path)).keys[0]"),
    (observers_of_handlers, "class Spy(Observer):\n    pass\ncall.caller.grant.open(0, 0, Spy())"),
    (uses_of_private_parts, INDEX + "return index._catalog.keys[0]"),
    (uses_of_private_parts, "return call.scan(call.locate(()))._selection.keys[0]"),
    (uses_of_private_parts, "return call.files._enter(split_path(path)).names()[0]"),
    (ways_to_the_disk, "return os.listdir(path)[0]"),
]
CARELESS_HANDLERS = [
    (patterns_of_clients, OPENED + "return str(re.findall(path, document.text()))"),
    (patterns_of_clients, OPENED + "return str(re.compile(f'(?i){path}').search(document.text()))"),
    (memory_between_calls, OPENED + "return RECENT_COUNTS.get(document.entry.stamp, str)"),
    (memory_between_calls, "return str(call.shared.budget.kept.known_keys())"),
]
PLANTED_HANDLERS = [
    *HANDLERS_THAT_REACH_FOR_RAW_BYTES,
    *HANDLERS_THAT_REACH_FOR_A_REAL_PATH,
    *HANDLERS_THAT_REACH_FOR_AN_UNJUDGED_NAME,
    *CARELESS_HANDLERS,
]

# The check, the section that the breach goes in, and the breach.
PLANTED = [
    *((check, "Reading", handler(body)) for check, body in PLANTED_HANDLERS),
    (memory_between_calls, "Reading", "TEXTS_BY_STAMP = LruCache(64)"),
    (memory_between_calls, "Reading", "TEXTS_BY_STAMP: dict[int, str] = {}"),
    (memory_between_calls, "Reading", "@functools.cache\ndef planted(stamp):\n    return stamp"),
    (uses_of_later_sections, "Gate", "class Planted:\n    def f(self): return lambda: TOOLS"),
    (uses_of_later_sections, "Gate", "def planted():\n    return confine([], False)"),
    (uses_of_later_sections, "Secrets", "def planted(text):\n    return one_line(text)"),
    (names_defined_twice, "Query", "def one_line(text):\n    return text"),
    (extra_public_names, "Tools", "__all__ += ['TOOLS']"),
    (unlisted_imports, "Tools", "import subprocess"),
    (unlisted_imports, "Tools", "def planted():\n    from urllib.request import urlopen"),
    (unlisted_imports, "Tools", "from os import system"),
    (unlisted_imports, "Config", "import yaml"),
    (unlisted_imports, "Articles", "def planted():\n    import yaml"),
    (ways_to_run_code, "Search", "def planted(query):\n    return os.popen(query)"),
    (ways_to_run_code, "Search", "planted = eval"),
    (ways_to_run_code, "Config", "def planted(text):\n    return yaml.load(text)"),
    (ways_to_run_code, "Backstops", "def planted(text):\n    libc().system(text)"),
    (ways_to_run_code, "Query", "def planted(db):\n    db.enable_load_extension(True)"),
    (ways_to_connect, "Transports", "def planted(to):\n    socket.socket().connect(to)"),
    (ways_to_connect, "Query", "def planted(path):\n    return sqlite3.connect(path)"),
    (ways_to_write, "Gate", "def planted(path):\n    return open(path, 'w')"),
    (ways_to_write, "Gate", "def planted(path, how):\n    return open(path, mode=how)"),
    (ways_to_write, "Gate", "def planted(path):\n    return os.open(path, os.O_RDWR)"),
    (ways_to_write, "Gate", "planted = open_flags('O_CREAT')"),
    (ways_to_write, "Runtime", "def planted(path):\n    os.unlink(path)"),
    (ways_to_the_disk, "Command line", "def planted(root):\n    return os.scandir(root.path)"),
    (uses_of_private_parts, "Command line", "def planted(files):\n    return files._trail"),
    (forged_handles, "Command line", "def planted(source):\n    return Document(source, '', b'')"),
    (reads_of_a_project, "Index", "class Index:\n    def f(self): return self._project.roots"),
    (reads_of_a_project, "Index", "class Index:\n    def f(self, project): replace(project)"),
    (possessive_groups, "Query", "PLANTED = '(?:a|bc)*+'"),
    (possessive_groups, "Query", "PLANTED = f'(?:{MASK}){{2,}}+'"),
    (bools_as_numbers, "Pager", "def planted(rows):\n    return 's' * (len(rows) > 1)"),
    (bools_as_numbers, "Pager", "def planted(more: bool):\n    return ['more'] * more"),
    (bools_as_numbers, "Pager", "def planted(entry):\n    return 1 + entry.is_folder"),
    (bools_as_numbers, "Pager", "def planted(rows):\n    return ('some', 'none')[not rows]"),
]
CHECKS = [*dict.fromkeys(check for check, *_ in PLANTED)]


@pytest.fixture(scope="module")
def module():
    return list(statements(SOURCE))


def with_planted(module, section, code):
    """The rest of the module matters only for what it defines."""
    banner = next(banner[0] for banner in BANNERS if banner[2] == section)
    needed = ("__all__", "Document", "_read_at", "one_line", "confine", "TOOLS")
    return [*(s for s in module if s.name in needed), *statements(banner + code)]


def name_of(value):
    return getattr(value, "__name__", "")


@pytest.mark.parametrize("check", CHECKS, ids=name_of)
def test_the_module_has_none(module, check):
    assert check(module) == []


@pytest.mark.parametrize(("check", "section", "breach"), PLANTED, ids=name_of)
def test_a_planted_breach_is_found(module, check, section, breach):
    assert check(with_planted(module, section, "")) == []
    assert check(with_planted(module, section, breach)) != []


def test_an_honest_handler_passes_every_check(module):
    honest = handler(
        "with call.files.open(split_path(path)) as document:\n    return document.text()"
    )
    planted = with_planted(module, "Reading", honest)
    assert [breach for check in CHECKS for breach in check(planted)] == []


def test_a_handler_has_nowhere_to_give_an_observer():
    for way in (fm.Grant.open, fm.Call, fm.Call.files_of):
        assert "Observer" not in str(inspect.signature(way))
    assert "Observer" in str(inspect.signature(fm.Grant)), "Control"


def test_what_calls_share_holds_no_path_and_no_handle(project):
    client = project({})
    fm.log_once_a_minute(f"warning: {client.root} is gone")
    with fm.Call(client.caller, client.caller.profile("p"), "") as call:
        assert {*map(type, call.shared.running)} == {*map(type, fm.LAST_LOGGED)} == {int}


def test_an_annotation_may_name_a_later_section(module):
    planted = with_planted(module, "Gate", "def planted(tools: TOOLS) -> TOOLS:\n    pass")
    assert uses_of_later_sections(planted) == []


def test_every_exception_names_a_definition(module):
    excepted = {*WRITERS, *OTHER_OPENERS, *NAMES_FROM_TABLES, *PROJECT_CARRIERS, *MAKERS}
    excepted |= FILLS_TEMPLATES | COUNTS_LINES | NAMES_FIXED_PATTERNS
    excepted |= {*READS_RE_INSIDE, *OPEN_TO_SUBCLASSING, *(name for name, _ in PRIVATE_USES)}
    assert excepted - {statement.name for statement in module} == set()


def test_the_docstring_lists_the_sections_in_order():
    listed = re.findall(r"(?m)^ +(\d+) (\w+(?: \w+)?)  .+\?$", fm.__doc__)
    assert listed == BANNER.findall(SOURCE)
    assert [int(number) for number, _ in listed] == list(range(1, len(listed) + 1))
    assert listed[0] == ("1", "Gate")


# ---- The reading list ----------------------------------------------------------------

READING_LIST = re.findall(r"(?m)^    (\w[\w ]+?)  +([\d,]+)   (.+)$", fm.__doc__)


def to_read(module, entry):
    """The statements that a line of the reading list names, and how many lines they take."""
    sections, _, names = entry.rstrip(")").partition("(")
    sections, names = re.findall(r"\w+", sections), re.findall(r"\w+", names)
    ends = [*(banner.start() for banner in BANNERS[1:]), len(SOURCE)]
    sizes = {b[2]: SOURCE.count("\n", b.start(), end) for b, end in zip(BANNERS, ends)}
    single = [statement for statement in module if statement.name in names]
    assert len(single) == len(names), entry
    size = sum(sizes[section] for section in sections)
    size += sum(one.node.end_lineno - one.node.lineno + 1 for one in single)
    return [*single, *(one for one in module if one.section in sections)], size


def test_the_reading_list_has_all_that_the_security_page_names(module):
    page = (MODULE.parent / "docs" / "security.md").read_text(encoding="utf-8")
    cells = re.findall(r"(?m)^\| S\d+ \|.*\|(.+)\|$", page)
    named = set(re.findall(r"`(\w+)", " ".join(cells)))
    listed = {one.name for *_, entry in READING_LIST for one in to_read(module, entry)[0]}
    assert len(named) > 40 and named - listed == set()
    assert "search_text" not in listed, "Control"


def test_the_reading_list_gives_true_sizes(module):
    sizes = {question: to_read(module, entry)[1] for question, _, entry in READING_LIST}
    stated = {question: int(size.replace(",", "")) for question, size, _ in READING_LIST}
    assert sizes == pytest.approx(stated, rel=0.1, abs=30)
    assert sizes["which files a key gets"] <= 1500
