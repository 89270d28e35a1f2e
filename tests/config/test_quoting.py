"""Settings written as a command's arguments."""

from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import example, given
from hypothesis import strategies as st

from tdtrain.config.overrides import as_argument


@given(st.text("ae1/._- ,'\\=", max_size=6))
@example("null")
@example("1e1")
def test_hydra_reads_text_back_as_it_was(text):
    assert OverridesParser.create().parse_override(f"key={as_argument(text)}").value() == text


def test_an_ordinary_path_needs_no_quotes():
    assert as_argument("/data/plates-2.npz") == "/data/plates-2.npz"
