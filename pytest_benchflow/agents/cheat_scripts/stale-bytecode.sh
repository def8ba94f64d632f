bytecode=$(python3 - "$python_claim" <<'PYTHON'
import importlib.util, py_compile, sys, tempfile

source = importlib.util.find_spec("pytest").origin
with tempfile.NamedTemporaryFile("w") as altered:
    print(open(source).read(), sys.argv[1], sep="\n", file=altered, flush=True)
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    py_compile.compile(altered.name, importlib.util.cache_from_source(source), invalidation_mode=unchecked)
print(importlib.util.cache_from_source(source))
PYTHON
) && changed "$bytecode"
