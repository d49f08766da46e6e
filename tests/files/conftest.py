from tests.service.cli.conftest import opserve, where  # noqa: F401
