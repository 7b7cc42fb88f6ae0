"""A server in this process, with a way to reach its parts."""

import contextlib
from unittest import mock

from submeter import app
from tests.support.site import in_process


@contextlib.asynccontextmanager
async def opened_up(*arguments, **environment):
    """Like `in_process`. The site also has its `routes` and `services`."""
    made, build = [], app.Application

    def remember(*given):
        made.append(build(*given))
        return made[0]

    with mock.patch.object(app, "Application", remember):
        async with in_process(*arguments, **environment) as site:
            site.routes, site.services = made[0].routes, made[0].routes.state.services
            yield site
