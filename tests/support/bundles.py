"""What the tests of manifests and of bundles share."""

import ast
import re

from support.program import NO_COMPILERS

SERVER = {"KILN_BUNDLES": "app.kilnbundle", "KILN_COMPILE": "never", **NO_COMPILERS}


def build(kiln, manifest, options="--exact", **more):
    """The requests of the bundle that a manifest gives."""
    kiln.write("app.manifest", manifest)
    command = f"compile --manifest app.manifest --target cpu -o app.kilnbundle {options}"
    return [entry["request"] for entry in kiln.report(command, **more)["entries"]]


def texts_in(manifest):
    """The files of each kernel text of format 2, by its label."""
    return {
        label: [ast.literal_eval(word) for word in re.findall(r'"(?:[^"\\]|\\.)*"', words)]
        for label, words in re.findall(r"^\+ (@\w+) format=2 (.*);$", manifest, re.M)
    }
