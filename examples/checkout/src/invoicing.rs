//! The route's layer and its handler.

use karafka_core::prelude::*;
use karafka_core::schema::SchemaRegistry;
use karafka_core::{Call, Layer, Next};

use crate::{INVOICES, Invoice, Order};

tokio::task_local! {
    static TENANT: String;
}

/// Refuses an order that names no tenant, and tells the handler which it is.
pub(crate) struct RequireTenant;

impl Layer for RequireTenant {
    async fn call(&self, call: Call, next: Next) -> Result<(), Failure> {
        let tenant = call.messages()[0].header("tenant").and_then(|header| header.text());
        let tenant = tenant.ok_or("the order names no tenant").permanent()?.to_owned();
        TENANT.scope(tenant, next.run(call)).await
    }
}

pub(crate) async fn invoice(
    (registry, tax_percent): (SchemaRegistry, u8),
    message: Message,
    ctx: Context,
) -> Result<(), Failure> {
    let Order { id, customer, cents, .. } = registry.decode(&message).await?;
    let tax_cents = cents.checked_mul(tax_percent.into()).ok_or("the amount is too large").permanent()? / 100;
    let invoice = Invoice { order: id, tenant: TENANT.get(), net_cents: cents, tax_cents };
    ctx.producer().send(registry.encode(Record::to(INVOICES).key(customer), &invoice).await?).await?;
    Ok(())
}
