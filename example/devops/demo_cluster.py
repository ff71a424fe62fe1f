"""An MCP server that stands in for a real cluster, so that the example touches nothing."""

from typing import Literal

from mcp.server.mcpserver import MCPServer

Service = Literal["checkout", "search", "database"]

cluster = MCPServer("cluster", log_level="WARNING")
health = {"checkout": "failing", "search": "healthy", "database": "healthy"}


@cluster.tool()
def status() -> dict[str, str]:
    """The health of every service."""
    return health


@cluster.tool()
def logs(service: Service) -> str:
    """A service's latest log lines."""
    if health[service] == "failing":
        return "ERROR connection pool exhausted for postgresql://shop:demo-password@database/shop"
    return f"INFO {service} is {health[service]}"


@cluster.tool()
def restart(service: Service) -> str:
    """Restart a service."""
    health[service] = "healthy"
    return f"Restarted {service}."


@cluster.tool()
def delete_service(service: Service) -> str:
    """Remove a service for good."""
    health[service] = "deleted"
    return f"Deleted {service}."


cluster.run()
