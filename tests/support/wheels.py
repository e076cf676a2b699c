"""Tiny wheels in a folder, which stands for a package index."""

import shutil
import zipfile


def write_wheel(folder, name, version, source, requires=(), plugin=None):
    """`plugin` is the source of a pytest plugin, which is the module `NAME_plugin`."""
    folder.mkdir(parents=True, exist_ok=True)
    info = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
    files = {
        f"{name}.py": source,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    if plugin is not None:
        files[f"{name}_plugin.py"] = plugin
        files[f"{info}/entry_points.txt"] = f"[pytest11]\n{name} = {name}_plugin\n"
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)


def write_index(folder, yanked=()):
    """Sorts the folder's wheels into the pages of a simple index, and gives its address."""
    for wheel in sorted(folder.glob("*.whl")):
        name, version = wheel.name.split("-")[:2]
        (folder / name).mkdir(exist_ok=True)
        wheel.rename(folder / name / wheel.name)
        mark = ' data-yanked=""' if version in yanked else ""
        with (folder / name / "index.html").open("a") as page:
            page.write(f'<a href="{wheel.name}"{mark}>{wheel.name}</a>\n')
    return folder.as_uri()


def install(wheel, site, installer="pip"):
    shutil.unpack_archive(wheel, site, "zip")
    name, version = wheel.name.split("-")[:2]
    (site / f"{name}-{version}.dist-info/INSTALLER").write_text(installer)


def only_from(folder):
    """The variables with which pip looks nowhere else."""
    return {
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": folder,
        "PIP_CONFIG_FILE": "/dev/null",
        "PIP_CONSTRAINT": None,
    }
