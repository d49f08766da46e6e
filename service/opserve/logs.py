"""This module writes logs to standard error, as one JSON object a line."""

import datetime
import json
import logging


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.datetime.fromtimestamp(record.created, datetime.UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **{name: value for name, value in getattr(record, "fields", {}).items() if value is not None},
        }
        if record.exc_info:
            entry["trace"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure(level: str) -> None:
    """Set up logging. The level applies to opserve's own lines; libraries log only warnings and errors."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(level=logging.ERROR if level == "error" else logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in ("opserve", "opserve_kernels"):
        logging.getLogger(package).setLevel(level.upper())
