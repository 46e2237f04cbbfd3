//! An app's way to a [`Reader`](crate::Reader), and to what else a replay of dead letters needs.

use super::{App, AppBuilder};
use crate::properties::Properties;
use crate::reader::ReaderBuilder;

/// What a blueprint keeps for this: the user's own properties, without the framework's defaults.
pub(super) struct Reading {
    of_consumers: Properties,
    #[cfg(feature = "cli")]
    of_producer: Properties,
}

impl AppBuilder {
    pub(super) fn reading(&self) -> Reading {
        let shared = self.properties.clone().and(&self.consumer_properties);
        // An app may leave it to each of its routes to name the brokers.
        let first = self.routes.first().filter(|_| !shared.has_brokers());
        Reading {
            of_consumers: first.into_iter().fold(shared, |shared, route| shared.and(&route.properties)),
            #[cfg(feature = "cli")]
            of_producer: self.properties.clone().and(&self.producer_properties),
        }
    }
}

impl App {
    /// Starts a [`Reader`](crate::Reader) with the app's brokers, its consumers' properties and its
    /// token provider. It doesn't need the app to be started, and may outlive it.
    pub fn reader(&self) -> ReaderBuilder {
        ReaderBuilder::new(self.0.reading.of_consumers.clone(), self.0.tokens.clone())
    }
}

#[cfg(feature = "cli")]
impl App {
    pub(crate) fn outlet(&self) -> std::sync::Arc<crate::outlet::KafkaOutlet> {
        self.0.outlet(self.0.tokens.as_ref().map(|provider| provider.on(tokio::runtime::Handle::current())))
    }

    pub(crate) fn shutdown_timeout(&self) -> std::time::Duration {
        self.0.shutdown_timeout
    }

    /// Dead letters are on the producer's cluster, which may not be the consumers'.
    pub(crate) fn dead_letter_reader(&self) -> ReaderBuilder {
        let Reading { of_consumers, of_producer } = &self.0.reading;
        let properties = if of_producer.brokers() == of_consumers.brokers() { of_consumers } else { of_producer };
        ReaderBuilder::new(properties.clone(), self.0.tokens.clone())
    }
}
