"""A share of the tests of transformers, under the two ends of the versions that work."""

import sys
from pathlib import Path

import pytest
from helpers import run_python

HERE = Path(__file__).parent
FILES = ["transformers_architectures_test", "transformers_masks_test", "trainer_names_test"]
SHARE = (
    "not cuda and (llama- or mistral or gpt2- or gpt_oss or no_tensor or packed_documents "
    "or own_mask or gemma_4 or adamw_torch)"
)


@pytest.mark.parametrize(("end", "version"), [("oldest", "4.57."), ("newest", "5.27.")])
def test_an_end_of_the_range_works(end, version, tmp_path):
    folder = Path(sys.prefix, f"transformers-{end}")
    if not folder.exists():
        pytest.skip(f"tools/test has not installed {folder.name}")
    arguments = [*(str(HERE / f"{name}.py") for name in FILES), "-q", "-k", SHARE]
    script = f"""
        import sys
        sys.path.insert(0, {str(folder)!r})
        import pytest, transformers
        print(transformers.__version__)
        sys.exit(pytest.main({[*arguments, f"--basetemp={tmp_path / 'inner'}"]!r}))
    """
    # The oldest version lacks what some of these tests need, and they say so.
    required = {"KILN_TEST_REQUIRE": ""} if end == "oldest" else {}
    output = run_python(script, tmp_path, **required)
    assert output.startswith(version)
    assert " passed" in output.splitlines()[-1]
