"""The application's own tables. Tierline keeps its sessions in another file, and knows nothing of these."""

from decimal import Decimal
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


class User(Base):
    __tablename__ = "users"
    tenant: Mapped[str] = mapped_column(ForeignKey(Tenant.name), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    is_manager: Mapped[bool]
    token_hash: Mapped[str] = mapped_column(unique=True)


class Order(Base):
    __tablename__ = "orders"
    tenant: Mapped[str] = mapped_column(ForeignKey(Tenant.name), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    customer: Mapped[str]
    item: Mapped[str]
    total: Mapped[Decimal] = mapped_column(Numeric(10, 2))
    delivery: Mapped[str]
    refunded: Mapped[Decimal | None] = mapped_column(Numeric(10, 2))
    refund_key: Mapped[str | None]


class Notification(Base):
    """A message to a tenant's managers. A real desk might send an email."""

    __tablename__ = "notifications"
    id: Mapped[str] = mapped_column(primary_key=True)
    tenant: Mapped[str] = mapped_column(ForeignKey(Tenant.name))
    ticket: Mapped[str]
    question: Mapped[str]
    text: Mapped[str]


def hash_token(token: str) -> str:
    return sha256(token.encode()).hexdigest()


def create_tables(engine: Engine) -> None:
    """A new database gets two shops. Their users have the same names, and their orders the same numbers."""
    Base.metadata.create_all(engine)
    with Session(engine) as db, db.begin():
        if db.scalar(select(Tenant)):
            return
        db.add(Tenant(name="north", instructions="You work for North Furniture. Be formal.", usd_per_month=50))
        db.add(Tenant(name="south", instructions="You work for South Cycles. Be casual.", usd_per_month=5))
        for tenant, large, small in [("north", "desk", "lamp"), ("south", "bicycle", "helmet")]:
            for name in ("customer", "manager"):
                token_hash = hash_token(f"{tenant}-{name}")
                db.add(User(tenant=tenant, name=name, is_manager=name == "manager", token_hash=token_hash))
            db.add(Order(tenant=tenant, number=1, customer="customer", item=large, total=250, delivery="delivered"))
            db.add(Order(tenant=tenant, number=2, customer="customer", item=small, total=40, delivery="due on Friday"))
