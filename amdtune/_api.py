"""What `import amdtune` offers. Importing this imports torch."""

from amdtune import functional
from amdtune.backends import register
from amdtune.cache import Trial
from amdtune.intercept.miss import UntunedError
from amdtune.offline.compare import compare
from amdtune.offline.comparison import Comparison
from amdtune.ops import Tolerance
from amdtune.scope.report import PassedOn, Report, Row, WholeCall
from amdtune.scope.scope import Scope, disable, enable, report, tune_pending, tuned

__all__ = [
    "Comparison",
    "PassedOn",
    "Report",
    "Row",
    "Scope",
    "Tolerance",
    "Trial",
    "UntunedError",
    "WholeCall",
    "compare",
    "disable",
    "enable",
    "functional",
    "register",
    "report",
    "tune_pending",
    "tuned",
]
