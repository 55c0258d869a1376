"""HTML reports: self-contained files without network requests or scripts."""

from bagwood.cli.report.render import write_model_page, write_outlier_page

__all__ = ["write_model_page", "write_outlier_page"]
