//! An app's [`Reader`](crate::Reader), and the other clients that a replay of dead letters needs.

use super::{App, AppBuilder};
use crate::kafka::properties::Properties;
use crate::kafka::reader::ReaderBuilder;

/// What a built app keeps for its readers: the user's own properties, without the framework's defaults.
pub(super) struct ReaderProperties {
    consumer: Properties,
    #[cfg(feature = "cli")]
    producer: Properties,
}

impl AppBuilder {
    pub(super) fn reader_properties(&self) -> ReaderProperties {
        let shared = self.properties.clone().and(&self.consumer_properties);
        // If only the routes name brokers, use the first route's properties.
        let first = self.routes.first().filter(|_| !shared.has_brokers());
        ReaderProperties {
            consumer: first.into_iter().fold(shared, |shared, route| shared.and(&route.properties)),
            #[cfg(feature = "cli")]
            producer: self.properties.clone().and(&self.producer_properties),
        }
    }
}

impl App {
    /// Starts a [`Reader`](crate::Reader) with the app's brokers, its consumers' properties and its
    /// token provider. It doesn't need the app to be started, and may outlive it.
    pub fn reader(&self) -> ReaderBuilder {
        ReaderBuilder::new(self.0.reader_properties.consumer.clone(), self.0.tokens.clone())
    }
}

#[cfg(feature = "cli")]
impl App {
    pub(crate) fn backend(&self) -> std::sync::Arc<crate::kafka::producer_backend::KafkaProducerBackend> {
        self.0.backend(self.0.tokens.as_ref().map(|provider| provider.on(tokio::runtime::Handle::current())))
    }

    pub(crate) fn shutdown_timeout(&self) -> std::time::Duration {
        self.0.shutdown_timeout
    }

    /// Dead letters are on the producer's cluster, which may not be the consumers'.
    pub(crate) fn dead_letter_reader(&self) -> ReaderBuilder {
        let ReaderProperties { consumer, producer } = &self.0.reader_properties;
        let properties = if producer.brokers() == consumer.brokers() { consumer } else { producer };
        ReaderBuilder::new(properties.clone(), self.0.tokens.clone())
    }
}
