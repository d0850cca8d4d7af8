from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
CONFIG_PACKAGES = [f"bgdebias.configs.{path.name}" for path in HERE.glob("configs/*") if any(path.glob("*.py"))]

setup(
    name="bgdebias",
    description="Background debiasing for video action recognition, as a plugin for mmaction2",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    keywords="action recognition, background bias, class-incremental learning, camera traps, mmaction2",
    classifiers=[f"Programming Language :: Python :: 3.{minor}" for minor in range(10, 15)],
    python_requires=">=3.10",
    packages=[*find_packages(include=["bgdebias", "bgdebias.*"]), *CONFIG_PACKAGES],
    package_dir={"bgdebias.configs": "configs"},
    package_data={"bgdebias.reporting": ["templates/*"]},
    py_modules=["bgdebias_cli"],
    install_requires=(HERE / "requirements.txt").read_text(encoding="utf-8").splitlines(),
    extras_require={
        "test": ["pytest>=8", "pytest-xdist", "tensorboard", "onnxscript", "frictionless", "playwright"],
        "lint": ["import-linter>=2.18", "mypy", "ruff", "types-tabulate"],
    },
    entry_points={"console_scripts": ["bgdebias = bgdebias_cli:main"]},
)
