"""What the tests of manifests and of bundles share."""

from support.program import NO_COMPILERS

SERVER = {"KILN_BUNDLES": "app.kilnbundle", "KILN_COMPILE": "never", **NO_COMPILERS}


def build(kiln, manifest, options="--exact", **more):
    """The requests of the bundle that a manifest gives."""
    kiln.write("app.manifest", manifest)
    command = f"compile --manifest app.manifest --target cpu -o app.kilnbundle {options}"
    return [entry["request"] for entry in kiln.report(command, **more)["entries"]]
