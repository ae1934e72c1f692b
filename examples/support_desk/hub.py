"""The hub, which runs tickets in the background. It reads a tenant's settings each time that a ticket runs."""

import json
from pathlib import Path

from sqlalchemy import Engine
from sqlalchemy.orm import Session

from tierline import Budget, Hub, Model, QuestionNotification, SessionInfo

from .agents import triage
from .database import Customer, Notification, Tenant, User


def create_hub(engine: Engine, store: Path) -> Hub[Customer]:
    def tenant_of(ticket: SessionInfo) -> Tenant:
        with Session(engine) as db:
            return db.get_one(Tenant, ticket.tenant)

    def deps_for(ticket: SessionInfo) -> Customer:
        with Session(engine) as db:
            user = db.get_one(User, (ticket.tenant, ticket.user))
        return Customer(engine, user.tenant, user.name, tenant_of(ticket).instructions)

    def model_for(ticket: SessionInfo) -> Model | None:
        tenant = tenant_of(ticket)
        return Model(tenant.model, api_key=tenant.api_key) if tenant.model or tenant.api_key else None

    def budget_for(ticket: SessionInfo) -> Budget:
        return Budget(steps=12, tenant_usd_per_month=tenant_of(ticket).usd_per_month)

    def notify_managers(asked: QuestionNotification) -> None:
        notification = Notification(
            id=asked.id,
            tenant=asked.tenant,
            ticket=asked.session,
            question=asked.question.id,
            text=f"{asked.question.tool} {json.dumps(asked.question.arguments)}",
        )
        with Session(engine) as db, db.begin():
            db.merge(notification)  # After a crash it may come again, with the same id.

    return Hub(
        triage, store=store, deps_for=deps_for, model_for=model_for, budget_for=budget_for, on_question=notify_managers
    )
