//! An app's [`Admin`] and its declared topics.

use std::collections::BTreeSet;

use super::{App, AppBuilder};
use crate::admin::{Admin, AdminError, TopicPlan, TopicProblem, TopicSpec};
use crate::kafka::properties::Properties;
use crate::model::message::Topic;

/// For a schedule's topic that isn't declared. It can't be changed later, since an id's records must stay in one partition.
const SCHEDULE_PARTITIONS: u32 = 4;

impl AppBuilder {
    /// Declares a topic's partitions, replication and configs, for [`App::plan_topics`](crate::App::plan_topics) and
    /// the command line's `topics`. Starting the app creates and changes nothing.
    pub fn declare_topic(mut self, topic: TopicSpec) -> Self {
        self.declared_topics.push(topic);
        self
    }
}

impl App {
    /// An [`Admin`] with the app's brokers, its consumers' properties and its token provider. It
    /// doesn't need the app to be started, and may outlive it.
    pub fn admin(&self) -> Admin {
        Admin::new(self.admin_properties(), self.0.builder.tokens.clone())
    }

    /// What [`declare_topic`](crate::AppBuilder::declare_topic) was given.
    pub fn declared_topics(&self) -> &[TopicSpec] {
        &self.0.builder.declared_topics
    }

    /// Compares the declared topics with the cluster, for [`Admin::migrate`]. The fleet's topic counts as declared, and so
    /// does a deferral topic or a schedule's that doesn't exist yet. The plan also names the routes' topics and dead
    /// letter topics that neither exist nor are declared.
    ///
    /// # Errors
    /// If the cluster refuses or doesn't answer, or a declared topic is used only on another cluster.
    pub async fn plan_topics(&self, admin: &Admin) -> Result<TopicPlan, AdminError> {
        // A route, or the producer, may use another cluster.
        let here = self.admin_properties();
        let is_here = |properties: &Properties| properties.brokers() == here.brokers();
        let (mut needed, mut elsewhere) = (BTreeSet::new(), BTreeSet::new());
        for plan in &self.0.groups {
            let side_topics = plan.routes.iter().flat_map(|route| route.side_topics().cloned());
            if is_here(&plan.properties) { &mut needed } else { &mut elsewhere }
                .extend(plan.group.topics().iter().cloned());
            if is_here(&self.0.producer_properties) { &mut needed } else { &mut elsewhere }.extend(side_topics);
        }
        let mut declared = self.declared_topics().iter().map(TopicSpec::name);
        if let Some(topic) = declared.find(|topic| elsewhere.contains(*topic) && !needed.contains(*topic)) {
            return Err(AdminError::Invalid(format!(
                "cannot plan topics: {topic} is declared, and its route or the producer uses other brokers than the \
                 app's; migrate it with an Admin for that cluster"
            )));
        }
        let mut declared = self.declared_topics().to_vec();
        let plan = admin.plan_topics_with(&declared, needed.clone()).await?;
        if is_here(&self.0.producer_properties) {
            for spec in self.implied_topics(admin, &plan).await? {
                declared.extend(declared.iter().all(|other| other.name != spec.name).then_some(spec));
            }
        }
        if declared.len() == self.declared_topics().len() {
            Ok(plan)
        } else {
            admin.plan_topics_with(&declared, needed).await
        }
    }

    /// The topics whose settings follow from the app. Where several routes share one, the largest comes first.
    async fn implied_topics(&self, admin: &Admin, plan: &TopicPlan) -> Result<Vec<TopicSpec>, AdminError> {
        let is_missing = |topic: &Topic| plan.problems().contains(&TopicProblem::Missing { topic: topic.clone() });
        let mut implied = Vec::new();
        let routes: Vec<_> =
            self.0.groups.iter().flat_map(|group| group.routes.iter().map(move |route| (group, route))).collect();
        for (group, route) in routes {
            let Some(deferral) = &route.deferral else { continue };
            let (store, source) = (deferral.topic().unwrap_or(&route.topic), &route.topic);
            let declared = self.declared_topics().iter().find(|spec| spec.name == *source).map(TopicSpec::partitions);
            // Nothing says how many partitions a pattern's topics will have, or a topic on another cluster.
            let is_known =
                route.kind.pattern().is_none() && group.properties.brokers() == self.admin_properties().brokers();
            let partitions = match declared {
                _ if !is_missing(store) || !is_known => continue,
                _ if store == source => SCHEDULE_PARTITIONS,
                Some(partitions) => partitions,
                None if is_missing(source) => continue,
                None => admin.describe_topic(source).await?.partitions.len().try_into().unwrap_or(u32::MAX),
            };
            implied.push(TopicSpec::new(store, partitions).config("cleanup.policy", "compact"));
        }
        implied.sort_by_key(|spec| std::cmp::Reverse(spec.partitions));
        #[cfg(feature = "fleet")]
        if let Some(topic) = self.0.builder.fleet_topic() {
            let partitions = match admin.describe_topic(topic).await {
                Ok(found) => found.partitions.len().try_into().unwrap_or(u32::MAX),
                // The plan reports it, if that is for another reason than that it is missing.
                Err(_) => 0,
            };
            implied.extend(self.0.builder.fleet.topic_spec(partitions));
        }
        Ok(implied)
    }

    /// Falls back to the first subscription group's properties if only the routes name brokers.
    fn admin_properties(&self) -> Properties {
        let shared = Admin::properties_from(&self.0.builder.shared_by_consumers());
        self.0.groups.first().filter(|_| !shared.has_brokers()).map_or(shared, |plan| plan.properties.clone())
    }
}

#[cfg(feature = "http")]
impl App {
    /// An `Admin` with the properties of one of its subscription groups.
    pub(crate) fn admin_of(&self, group: &crate::model::subscription::SubscriptionGroup) -> Admin {
        let plan = self.0.groups.iter().find(|plan| *plan.group == *group);
        plan.map_or_else(|| self.admin(), |plan| Admin::new(plan.properties.clone(), self.0.builder.tokens.clone()))
    }

    #[cfg(feature = "cli")]
    pub(crate) fn admin_of_producer(&self) -> Admin {
        let (properties, tokens) = self.0.builder.producer_access();
        Admin::new(Admin::properties_from(&properties), tokens)
    }

    /// With the properties by which the app reads what its producer has written.
    #[cfg(feature = "cli")]
    pub(crate) fn admin_of_side_topics(&self) -> Admin {
        let (properties, tokens) = self.0.producer_cluster();
        Admin::new(Admin::properties_from(&properties), tokens)
    }

    /// All routes, with those of each subscription group next to each other.
    pub(crate) fn routes(
        &self,
    ) -> impl Iterator<Item = (&crate::model::subscription::SubscriptionGroup, &crate::routing::RouteSpec)> {
        self.0.groups.iter().flat_map(|plan| plan.routes.iter().map(|route| (&*plan.group, &**route)))
    }
}
