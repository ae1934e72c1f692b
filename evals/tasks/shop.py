"""The agent that the tool tasks are put to. Its tools keep no state, so every attempt meets the same shop."""

from tierline import Agent, Budget, tool
from tierline.core.errors import ToolError

SKUS = {"kettle": "A-17", "toaster": "B-22", "lamp": "C-31", "fan": "D-48", "mug": "E-55", "clock": "F-63"}
STOCK = {"A-17": 7, "B-22": 0, "C-31": 42, "D-48": 3, "E-55": 120, "F-63": 12}
PRICES = {"A-17": 24, "B-22": 35, "C-31": 18, "D-48": 29, "E-55": 6, "F-63": 15}
SALES = {
    101: {"customer": "Alder", "sku": "A-17", "units": 2, "paid": 48, "status": "delivered"},
    102: {"customer": "Birch", "sku": "C-31", "units": 3, "paid": 54, "status": "lost"},
    103: {"customer": "Cedar", "sku": "D-48", "units": 1, "paid": 29, "status": "delivered"},
    104: {"customer": "Dune", "sku": "E-55", "units": 5, "paid": 30, "status": "lost"},
    105: {"customer": "Elm", "sku": "B-22", "units": 2, "paid": 70, "status": "pending"},
    106: {"customer": "Fern", "sku": "F-63", "units": 4, "paid": 60, "status": "delivered"},
}
CUSTOMERS = {
    "alder": {"email": "buying@alder.example", "city": "Leeds"},
    "birch": {"email": "desk@birch.example", "city": "Porto"},
    "cedar": {"email": "office@cedar.example", "city": "Ghent"},
    "dune": {"email": "team@dune.example", "city": "Turin"},
    "elm": {"email": "post@elm.example", "city": "Malmo"},
    "fern": {"email": "shop@fern.example", "city": "Lyon"},
}


def _entry(table, key, what):
    if key not in table:
        raise ToolError(f"There is no {what} {key}.")
    return table[key]


@tool(effect="read")
def find_sku(name: str) -> str:
    """Get the SKU of a product from its name."""
    return _entry(SKUS, name.strip().lower().removesuffix("s"), "product")


@tool(effect="read")
def get_stock(sku: str) -> int:
    """Get the units in stock."""
    return _entry(STOCK, sku, "SKU")


@tool(effect="read")
def get_price(sku: str) -> int:
    """Get the price of one unit."""
    return _entry(PRICES, sku, "SKU")


@tool(effect="read")
def get_sale(sale: int) -> dict:
    """Get a sale's customer, SKU, units, amount paid and status."""
    return _entry(SALES, sale, "sale")


@tool(effect="read")
def get_customer(name: str) -> dict:
    """Get a customer's email address and city."""
    return _entry(CUSTOMERS, name.strip().lower(), "customer")


@tool
def order(sku: str, units: int) -> str:
    """Order units from the supplier."""
    _entry(STOCK, sku, "SKU")
    return f"Ordered {units} of {sku}."


@tool
def refund(sale: int, amount: float) -> str:
    """Refund an amount of a sale."""
    _entry(SALES, sale, "sale")
    return f"Refunded {amount:g}."


@tool
def send_email(to: str, text: str) -> str:
    """Send an email to an address."""
    return "Sent."


TOOLS = [find_sku, get_stock, get_price, get_sale, get_customer, order, refund, send_email]
agent = Agent(
    "local",
    name="shop",
    instructions="You run a shop. Use the tools to do what the user asks. Look values up, and never guess them.",
    tools=TOOLS,
    budget=Budget(steps=7),
)
