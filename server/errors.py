"""A refusal or failure, in terms that any dialect can put in its own envelope."""

HUNG_UP = 499  # nginx's status for it


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code
        self.status = status


def hung_up() -> ApiError:
    return ApiError("The client closed the connection.", status=HUNG_UP)


def unsupported(param: str, what: str | None = None, instead: str | None = None) -> ApiError:
    advice = f" Use `{instead}`." if instead else ""
    return ApiError(f"{what or f'`{param}`'} is not supported here.{advice}", param, "unsupported_parameter")


def context_exceeded(context: int, param: str, request_size: str) -> ApiError:
    # Clients match on the first sentence to learn that they should shorten their history.
    message = f"This model's maximum context length is {context} tokens. However, {request_size}."
    return ApiError(message, param, "context_length_exceeded")
