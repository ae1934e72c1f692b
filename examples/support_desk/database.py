"""The application's own tables. Tierline keeps its sessions in another file, and knows nothing of these."""

from base64 import b64encode
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from hashlib import sha256

from sqlalchemy import Engine, ForeignKey, Numeric, select
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column


class Base(DeclarativeBase):
    pass


class Tenant(Base):
    __tablename__ = "tenants"
    name: Mapped[str] = mapped_column(primary_key=True)
    instructions: Mapped[str]
    usd_per_month: Mapped[float]
    model: Mapped[str | None]  # Such as "openai:gpt-5". Without one, the tenant uses the default model.
    api_key: Mapped[str | None]
    webhook_secret: Mapped[str]  # What its payment provider signs with.


class User(Base):
    __tablename__ = "users"
    tenant: Mapped[str] = mapped_column(ForeignKey(Tenant.name), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    is_manager: Mapped[bool]
    token_hash: Mapped[str] = mapped_column(unique=True)


class Product(Base):
    __tablename__ = "products"
    tenant: Mapped[str] = mapped_column(ForeignKey(Tenant.name), primary_key=True)
    item: Mapped[str] = mapped_column(primary_key=True)
    price: Mapped[Decimal] = mapped_column(Numeric(10, 2))
    stock: Mapped[int]
    is_oversized: Mapped[bool] = mapped_column(default=False)


class Order(Base):
    __tablename__ = "orders"
    tenant: Mapped[str] = mapped_column(ForeignKey(Tenant.name), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    customer: Mapped[str]
    item: Mapped[str]
    total: Mapped[Decimal] = mapped_column(Numeric(10, 2))
    paid: Mapped[Decimal] = mapped_column(Numeric(10, 2), default=0)
    delivery: Mapped[str] = mapped_column(default="reserved")
    refunded: Mapped[Decimal | None] = mapped_column(Numeric(10, 2))
    reserve_key: Mapped[str | None] = mapped_column(unique=True)
    refund_key: Mapped[str | None]

    def summary(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in ("number", "item", "total", "paid", "delivery", "refunded")}


class Notification(Base):
    """A message to a tenant's managers. A real desk might send an email."""

    __tablename__ = "notifications"
    id: Mapped[str] = mapped_column(primary_key=True)
    tenant: Mapped[str] = mapped_column(ForeignKey(Tenant.name))
    ticket: Mapped[str]
    question: Mapped[str]
    text: Mapped[str]


@dataclass(frozen=True)
class Customer:
    """The deps: whose ticket this is. Tools learn that from here, so no model can ask for another's orders."""

    engine: Engine
    tenant: str
    name: str
    shop_instructions: str

    def orders(self) -> dict[int, Order]:
        with Session(self.engine) as db:
            found = db.scalars(select(Order).filter_by(tenant=self.tenant, customer=self.name))
            return {order.number: order for order in found}


def hash_token(token: str) -> str:
    return sha256(token.encode()).hexdigest()


def create_tables(engine: Engine) -> None:
    """A new database gets two shops. Their users have the same names, and their orders the same numbers."""
    Base.metadata.create_all(engine)
    with Session(engine) as db, db.begin():
        if db.scalar(select(Tenant)):
            return
        for tenant, instructions, cap, (large, small, oversized) in [
            ("north", "You work for North Furniture. Be formal.", 50, ("desk", "lamp", "wardrobe")),
            ("south", "You work for South Cycles. Be casual.", 5, ("bicycle", "helmet", "tandem")),
        ]:
            secret = "whsec_" + b64encode(f"{tenant}-sample-webhook-secret".encode()).decode()
            db.add(Tenant(name=tenant, instructions=instructions, usd_per_month=cap, webhook_secret=secret))
            for name in ("customer", "manager"):
                token_hash = hash_token(f"{tenant}-{name}")
                db.add(User(tenant=tenant, name=name, is_manager=name == "manager", token_hash=token_hash))
            db.add(Product(tenant=tenant, item=small, price=40, stock=5))
            db.add(Product(tenant=tenant, item=oversized, price=900, stock=1, is_oversized=True))
            sample_order = partial(Order, tenant=tenant, customer="customer")
            db.add(sample_order(number=1, item=large, total=250, paid=250, delivery="delivered"))
            db.add(sample_order(number=2, item=small, total=40, paid=40, delivery="due on Friday"))
