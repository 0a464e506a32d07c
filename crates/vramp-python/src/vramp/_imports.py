"""Acting right after a module's import, as installing vramp in a framework does.

Importing that any sooner would come before a script has set the variables that it reads then.
"""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from vramp._library import InstallError
from vramp._releases import TooNewError

Action = Callable[[ModuleType], None]


def after_import(name: str, action: Action) -> None:
    """Passes that module to `action` now if it has been imported, and otherwise once it is.

    A module that is half-way through its import is seen only by a call from before that began.
    """
    module = sys.modules.get(name)
    if module is None:
        sys.meta_path.insert(0, _Finder(name, action))
    elif not getattr(module.__spec__, "_initializing", False):
        action(module)


def install_on_import(framework: str) -> None:
    """Installs vramp in `framework` in the same way."""
    after_import(framework, _install_or_exit)


def _install_or_exit(module: ModuleType) -> None:
    framework = module.__name__
    try:
        importlib.import_module(f"vramp.{framework}").install()
    except TooNewError as error:
        # An upgrade of the framework must not stop every job that has VRAMP_INSTALL=1.
        print(f"vramp: {error}. Going on without vramp.", file=sys.stderr)
    except InstallError as error:
        # A script that guards its imports must not carry on without vramp.
        raise SystemExit(f"vramp: {error}") from None
    else:
        # Only now, so that a Python which imports no framework does not pay for it at its start.
        from vramp import _report

        _report.watch(framework)


class _Finder(MetaPathFinder):
    def __init__(self, name: str, action: Action) -> None:
        self.name, self.action = name, action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self.name:
            return None
        others = [it for it in sys.meta_path if not isinstance(it, _Finder)]
        spec = next(filter(None, (it.find_spec(name, path, target) for it in others)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self.action)
        return spec


class _Loader(Loader):
    def __init__(self, inner: Loader, action: Action) -> None:
        self.inner, self.action = inner, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self.inner.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__:
            module.__spec__.loader = module.__loader__ = self.inner
        self.inner.exec_module(module)
        self.action(module)
