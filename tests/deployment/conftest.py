import json
import os
import shlex
import shutil
from pathlib import Path

import pytest

from support import JOB_TEXT, REPOSITORY_ROOT, require_tools, run_command


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.chmod(0o777)  # The image's user must be able to write here.
    Path("job.toml").write_text(JOB_TEXT)


@pytest.fixture(scope="session")
def buildah(tmp_path_factory):
    """The buildah command, with a temporary image store or the persistent one at ERGONET_IMAGES."""
    require_tools("buildah")
    persistent_store = os.environ.get("ERGONET_IMAGES")
    store = Path(persistent_store or tmp_path_factory.mktemp("images")).absolute()
    command = ["buildah", "--root", store / "root", "--runroot", store / "run"]
    command += ["--storage-driver", os.environ.get("STORAGE_DRIVER", "overlay")]
    yield command
    run_command(*command, "rm", "--all")
    if not persistent_store:
        run_command(*command, "rmi", "--all", "--force")


@pytest.fixture(scope="session")
def image(buildah, tmp_path_factory):
    """The Dockerfile's image, on a base made from Debian's packages, so no registry is needed."""
    require_tools("mmdebstrap", "micromamba")
    if "localhost/base" not in run_command(*buildah, "images"):
        archive = tmp_path_factory.mktemp("base") / "base.tar"
        bootstrap_options = ["--variant=minbase", "--include=ca-certificates"]
        run_command("mmdebstrap", *bootstrap_options, "bookworm", archive, timeout=600)
        base = run_command(*buildah, "from", "scratch")
        run_command(*buildah, "add", base, archive, "/")
        run_command(
            *buildah, "copy", base, Path(shutil.which("micromamba")).resolve(), "/usr/local/bin/"
        )
        run_command(*buildah, "config", "--env", "PATH=/usr/local/bin:/usr/bin:/bin", base)
        run_command(*buildah, "commit", "--rm", base, "localhost/base")
        archive.unlink()
    run_command(
        *buildah, "build", "--isolation=chroot", "--pull-never", "--layers",
        "--build-arg=BASE=localhost/base",
        "--build-arg=PIP_CERT=/etc/ssl/certs/ca-certificates.crt",  # Use the host's certificates.
        "--volume=/etc/ssl/certs:/etc/ssl/certs:ro",
        "--file", REPOSITORY_ROOT / "docker/Dockerfile", "--tag=localhost/ergonet", REPOSITORY_ROOT,
        timeout=1500,
    )  # fmt: skip
    return "localhost/ergonet"


@pytest.fixture(scope="session")
def container(buildah, image, tmp_path_factory):
    """A script that takes ``[options of buildah run] -- command``. The image is read-only."""
    name = run_command(*buildah, "from", "--pull-never", image)
    root = run_command(*buildah, "mount", name)
    for mount_point in ("hosts", "hostname", "resolv.conf"):
        Path(root, "etc", mount_point).touch()
    # buildah run has no --read-only, so each directory is bind-mounted read-only on itself.
    writable_names = {"dev", "mnt", "proc", "run", "sys", "tmp", "work"}
    directories = [path for path in Path(root).iterdir() if path.is_dir() and not path.is_symlink()]
    read_only_volumes = shlex.join(
        f"--volume={path}:/{path.name}:ro"
        for path in directories
        if path.name not in writable_names
    )
    script = tmp_path_factory.mktemp("container") / "container"
    script.write_text(f"""#!/bin/bash
options=(--isolation=chroot --volume="$PWD:/work" {read_only_volumes})
while [[ $1 != -- ]]; do options+=("$1"); shift; done
for name in ${{!PMIX_*}} ${{!OMPI_*}} ${{!PRTE_*}} ${{!SLURM_*}}; do
    options+=(--env="$name=${{!name}}")
done
exec {shlex.join(map(str, buildah))} run "${{options[@]}}" {name} "$@"
""")
    script.chmod(0o755)
    assert (
        json.loads(run_command(*buildah, "inspect", name))["OCIv1"]["config"]["User"]
        == "10001:10001"
    )
    return script
