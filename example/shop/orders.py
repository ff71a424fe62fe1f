"""The assistant's tools, and the rule for refunds. A SQLite table stands in for your order system."""

import sqlite3
from contextlib import closing
from pathlib import Path

from hal_engine import Plugin, Ruling, ToolCallEvent, ToolContext, ToolRegistry, ToolResult, User

DATABASE = Path(__file__).with_name("orders.db")
EUROS_WITHOUT_APPROVAL = 20
CUSTOMERS = {"scopes": ["customer"]}  # A guest has no scopes, so the model offers a guest neither tool.
NO_SUCH_ORDER = "There is no such order in this account."


def query(sql: str, *values: object) -> list[sqlite3.Row]:
    with closing(sqlite3.connect(DATABASE)) as database, database:
        database.row_factory = sqlite3.Row
        return database.execute(sql, values).fetchall()


def find(user: User, order_id: str) -> sqlite3.Row | None:
    """Find one of the user's own orders. The model chooses `order_id`, but it cannot choose the user."""
    sql = "SELECT * FROM orders WHERE shop = ? AND customer = ? AND id = ?"
    return next(iter(query(sql, user.tenant, user.id, order_id.upper())), None)


def orders_of(user: User) -> list[sqlite3.Row]:
    return query("SELECT * FROM orders WHERE shop = ? AND customer = ? ORDER BY id", user.tenant, user.id)


tools = ToolRegistry()


@tools.tool(audience=CUSTOMERS, idempotent=True)
def order_status(order_id: str, context: ToolContext) -> ToolResult | str:
    """Look up one of the customer's orders, such as A-17."""
    order = find(context.user, order_id)
    if order is None:
        return NO_SUCH_ORDER
    # The model reads the text. The shop's page draws a card from the data.
    card = {key: order[key] for key in ("id", "item", "status")}
    return ToolResult(f"Order {order['id']} ({order['item']}) is {order['status']}.", data=card)


# A second run changes nothing, so the engine may repeat a call that a crash cut short. With a payment
# service, get the same effect by sending `context.call_id` as the idempotency key.
@tools.tool(audience=CUSTOMERS, idempotent=True)
def refund(order_id: str, context: ToolContext) -> str:
    """Refund one of the customer's orders in full."""
    order = find(context.user, order_id)
    if order is None:
        return NO_SUCH_ORDER
    query("UPDATE orders SET status = 'refunded' WHERE shop = ? AND id = ?", order["shop"], order["id"])
    return f"Order {order['id']} is refunded. €{order['euros']} will be back on the card in three days."


def check_refund(call: ToolCallEvent) -> Ruling | None:
    """Send a large refund to a supervisor, who reads the reason. Refuse one that cannot be paid."""
    if call.name != "refund":
        return None
    order = find(call.user, call.arguments["order_id"])
    if order is None:
        return Ruling("deny", NO_SUCH_ORDER)
    if order["status"] == "refunded":
        return Ruling("deny", "This order has already been refunded.")
    if order["euros"] > EUROS_WITHOUT_APPROVAL:
        return Ruling("ask", f"€{order['euros']} for: {order['item']}.", approver="supervisor")
    return None


refund_rules = Plugin("refund_rules", policy=check_refund)

query("CREATE TABLE IF NOT EXISTS orders (shop, id, customer, item, euros, status, PRIMARY KEY (shop, id))")
query("""
    INSERT OR IGNORE INTO orders VALUES
        ('otter', 'A-16', 'ada', 'Brass bell', 18, 'delivered'),
        ('otter', 'A-17', 'ada', 'Leather saddle', 89, 'delivered'),
        ('otter', 'A-18', 'ada', 'Dynamo lamp', 42, 'shipped'),
        ('otter', 'B-1', 'bob', 'Canvas pannier', 64, 'delivered'),
        ('otter', 'B-2', 'bob', 'Inner tube', 7, 'delivered'),
        ('heron', 'A-17', 'ada', 'Atlas of rivers', 55, 'delivered'),
        ('heron', 'A-18', 'ada', 'Field guide to waders', 19, 'packed')
""")
