import gc
import subprocess
import sys
import weakref

from nodeagent.daemon import interpreter


class Job:
    pass


def test_what_outlives_a_long_collection_is_not_walked_again_and_is_still_freed(monkeypatch):
    monkeypatch.setattr(interpreter, "LONG_COLLECTION", -1)
    job = Job()
    reference = weakref.ref(job)
    gc.callbacks.append(interpreter._ShortCollections())
    try:
        assert id(job) in map(id, gc.get_objects())
        gc.collect()
        assert id(job) not in map(id, gc.get_objects())
        del job
        assert reference() is None
    finally:
        gc.callbacks.pop()
        gc.unfreeze()


def test_seldom_used_libraries_are_loaded_at_their_first_use_and_not_before():
    program = """
import os, sys
from nodeagent.daemon import interpreter
environment = dict(os.environ)
with interpreter.sparing_imports():
    import difflib as deferred, nodeagent.agent
    from html import escape
assert dict(os.environ) == environment
assert not {"difflib", "idna", "charset_normalizer", "html"} & sys.modules.keys()
assert escape("<\x27>", quote=False) == "&lt;\x27&gt;"
import yarl
assert yarl.URL("http://bücher.example").raw_host == "xn--bcher-kva.example"
assert deferred.get_close_matches("gpu", ["gpus"]) == ["gpus"]
import difflib
assert difflib.__file__
"""
    subprocess.run([sys.executable, "-c", program], check=True)
