from tests.mindspore.conftest import project  # noqa: F401
