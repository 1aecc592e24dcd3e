"""What programs and stored files of earlier releases rely on. The files here only ever grow."""

import re
from pathlib import Path

import pytest

HERE = Path(__file__).parent
LIBRARY = HERE.parents[1] / "src/kernels"
RELEASED = (HERE / "signatures.txt").read_text().splitlines()

# The modules whose functions 0.1's manual shows, and the one function that it shows of another.
PUBLIC = r"(math|optim|random): |blockwise: fn blockwise_level"


def importable():
    """The heading of each function, and the name of each constant, that another file can import."""
    for module in sorted(LIBRARY.glob("*.kiln")):
        for found in re.findall(r"^fn [a-z][^{]*|^const [A-Z]\w*", module.read_text(), re.M):
            heading = f"{module.stem}: {' '.join(found.split())}"
            yield heading
            yield in_f32(heading)


def in_f32(heading):
    """What a function that is generic in its arithmetic, W, is for f32."""
    declaration = r"W: f32 \| f64( = f32)?"
    return re.sub(r"\bW\b", "f32", re.sub(f"<{declaration}>|, {declaration}", "", heading))


def without_choices(signature):
    """Which value the lengths choose for a `const` is a matter of speed."""
    return re.sub(r"= (\w+ <= \d+|by \w+(, \w+\b(?![: ]))*)", "= chosen", signature)


def takes_the_calls_of(kernel, signature):
    """Whether it has that signature, but for optional axes and optional parameters at the end."""
    forms = [kernel["signature"]]
    for parameter in reversed(kernel["parameters"]):
        if not parameter["optional"]:
            break
        forms.append(forms[-1].removesuffix(f", {parameter['declaration']})") + ")")
    forms += [re.sub(r"(?<=\[)(\w+\?, )+", "", form) for form in forms]
    return without_choices(signature) in map(without_choices, forms)


def test_public_modules_offer_what_they_have_on_record():
    assert not {line for line in RELEASED if re.match(PUBLIC, line)} - set(importable())


def test_public_modules_offer_only_what_the_manual_shows():
    # Stored text does not carry them, so it would freeze any other name too.
    manual = " ".join(page.read_text() for page in (HERE.parents[1] / "docs").glob("*.md"))
    names = {re.match(r"(\w+): \w+ (\w+)", heading).groups() for heading in importable()}
    public = {(module, name) for module, name in names if not module.startswith("_")}
    assert {
        (module, name) for module, name in public if not re.search(rf"`{name}\b", manual)
    } == set()


def test_kernels_take_every_call_on_record(kiln):
    kernels = kiln.report("kernels")["kernels"]
    recorded = [line for line in RELEASED if not re.match(r"\w+: ", line)]
    assert {kernel["signature"] for kernel in kernels} <= set(recorded)
    for signature in recorded:
        assert any(takes_the_calls_of(kernel, signature) for kernel in kernels), signature


@pytest.mark.parametrize("manifest", sorted(HERE.glob("*.manifest")), ids=lambda path: path.stem)
def test_a_recording_with_composed_rules_and_an_edited_attention_builds(kiln, manifest):
    kiln.text(["compile", "--manifest", manifest, "--target", "cpu", "--exact", "-o", "app"])
    requests = re.findall(r"^\+ @\w+:\w+ ", manifest.read_text(), re.M)
    assert len(kiln.entries("app")) == len(requests) > 0
