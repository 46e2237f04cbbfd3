//! An app's [`Reader`](crate::Reader), and the other clients that a replay of dead letters needs.

use super::{App, AppPlan};
use crate::kafka::properties::Properties;
use crate::kafka::reader::ReaderBuilder;

impl App {
    /// Starts a [`Reader`](crate::Reader) with the app's brokers, its consumers' properties and its
    /// token provider. It doesn't need the app to be started, and may outlive it.
    pub fn reader(&self) -> ReaderBuilder {
        ReaderBuilder::new(self.0.reader_properties(), self.0.builder.tokens.clone())
    }
}

impl AppPlan {
    /// A consumer's properties for the producer's cluster, which may not be the consumers'.
    pub(super) fn producer_cluster(&self) -> Properties {
        let (app, consumer) = (&self.builder, self.reader_properties());
        let producer = app.properties.clone().and(&app.producer_properties);
        if producer.brokers() == consumer.brokers() { consumer } else { producer }
    }

    /// If only the routes name brokers, the first route's properties are added.
    fn reader_properties(&self) -> Properties {
        let shared = self.builder.shared_by_consumers();
        let first = self.builder.routes.first().filter(|_| !shared.has_brokers());
        first.into_iter().fold(shared, |shared, route| shared.and(&route.properties))
    }
}

#[cfg(feature = "cli")]
impl App {
    pub(crate) fn backend(&self) -> std::sync::Arc<crate::kafka::producer_backend::KafkaProducerBackend> {
        self.0.backend(self.0.builder.tokens.as_ref().map(|provider| provider.on(tokio::runtime::Handle::current())))
    }

    pub(crate) fn shutdown_timeout(&self) -> std::time::Duration {
        self.0.builder.shutdown_timeout
    }

    pub(crate) fn dead_letter_reader(&self) -> ReaderBuilder {
        ReaderBuilder::new(self.0.producer_cluster(), self.0.builder.tokens.clone())
    }

    pub(crate) fn logs(&self) -> std::sync::Arc<dyn crate::producer::Logs> {
        self.0.logs(tokio::runtime::Handle::current())
    }
}
