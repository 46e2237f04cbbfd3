//! An app's [`Reader`](crate::Reader), and the other clients that a replay of dead letters needs.

use super::App;
use crate::kafka::properties::Properties;
use crate::kafka::reader::ReaderBuilder;

impl App {
    /// Starts a [`Reader`](crate::Reader) with the app's brokers, its consumers' properties and its
    /// token provider. It doesn't need the app to be started, and may outlive it.
    pub fn reader(&self) -> ReaderBuilder {
        ReaderBuilder::new(self.reader_properties(), self.0.builder.tokens.clone())
    }

    /// If only the routes name brokers, the first route's properties are added.
    fn reader_properties(&self) -> Properties {
        let shared = self.0.builder.shared_by_consumers();
        let first = self.0.builder.routes.first().filter(|_| !shared.has_brokers());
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

    /// Dead letters are on the producer's cluster, which may not be the consumers'.
    pub(crate) fn dead_letter_reader(&self) -> ReaderBuilder {
        let (app, consumer) = (&self.0.builder, self.reader_properties());
        let producer = app.properties.clone().and(&app.producer_properties);
        let properties = if producer.brokers() == consumer.brokers() { consumer } else { producer };
        ReaderBuilder::new(properties, app.tokens.clone())
    }
}
