//! `check`: connects as the app would, and finds what would stop it.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::json;

use super::console::Console;
use super::error::{CliError, Exit};
use super::loaded_app::LoadedApp;
use crate::admin::{Admin, AdminError, TopicConfig};
use crate::kafka::api::ApiVersions;
use crate::kafka::client::setting_for_strategy;
use crate::kafka::cluster::GroupAccess;
use crate::kafka::cluster::Operation::{self, DescribeConfigs, Read, Write};
use crate::kafka::properties::Properties;
use crate::model::error::ErrorCode;
use crate::model::message::Topic;
use crate::model::subscription::SubscriptionGroup;
use crate::routing::RouteSpec;

#[derive(Clone, Copy, PartialEq, Serialize, derive_more::Display)]
#[serde(rename_all = "lowercase")]
#[display(rename_all = "lowercase")]
enum Level {
    Problem,
    Warning,
}

#[derive(PartialEq, Serialize)]
struct Finding {
    level: Level,
    resource: String,
    text: String,
}

struct Check<'a> {
    session: &'a LoadedApp,
    /// The release of each cluster, by its list of brokers.
    releases: BTreeMap<String, Option<&'static str>>,
    findings: Vec<Finding>,
}

/// A topic that exists, and that the principal may see.
struct Found {
    partitions: usize,
    /// Empty if they may not be read.
    configs: BTreeMap<String, TopicConfig>,
}

impl Found {
    fn config(&self, name: &str) -> Option<&str> {
        self.configs.get(name)?.value.as_deref()
    }

    fn largest_batch(&self) -> Option<u64> {
        self.config("max.message.bytes")?.parse().ok()
    }
}

/// `None` if the broker refuses with this code.
fn unless<T>(code: ErrorCode, result: Result<T, AdminError>) -> Result<Option<T>, AdminError> {
    match result {
        Err(AdminError::Kafka(error)) if error.code() == code => Ok(None),
        other => other.map(Some),
    }
}

impl Check<'_> {
    fn note(&mut self, level: Level, resource: impl Display, text: impl Display) {
        let finding = Finding { level, resource: resource.to_string(), text: text.to_string() };
        if !self.findings.contains(&finding) {
            self.findings.push(finding);
        }
    }

    fn require(&mut self, resource: &str, needed: &[Operation], allowed: Option<&[Operation]>) {
        let Some(allowed) = allowed else {
            return self.note(Level::Warning, "brokers", "they don't say what is allowed, so ACLs are not checked");
        };
        for operation in needed.iter().filter(|operation| !allowed.contains(operation)) {
            self.note(Level::Problem, resource, format_args!("this principal needs an ACL that allows {operation}"));
        }
    }

    async fn connect(&mut self, admin: &Admin) -> Result<ApiVersions, AdminError> {
        let versions = admin.api_versions().await?;
        self.releases.insert(admin.properties().brokers().to_owned(), versions.release());
        Ok(versions)
    }

    async fn topic(&mut self, admin: &Admin, topic: &Topic, needed: &[Operation]) -> Result<Option<Found>, AdminError> {
        let resource = format!("topic {topic}");
        match unless(ErrorCode::TOPIC_AUTHORIZATION, admin.topic_access(topic).await)? {
            None => self.require(&resource, needed, Some(&[])),
            Some(None) => {
                let app = &self.session.app;
                let is_declared =
                    app.declared_topics().iter().any(|spec| spec.name() == topic) || app.fleet_topic() == Some(topic);
                let remedy = if is_declared { "`topics migrate` creates it" } else { "create it, or check its name" };
                self.note(Level::Problem, resource, format_args!("it does not exist; {remedy}"));
            }
            Some(Some(access)) => {
                self.require(&resource, needed, access.allowed.as_deref());
                // Besides an ACL, some services have no such request.
                let configs = admin.topic_configs(topic).await;
                return Ok(Some(Found { partitions: access.partitions, configs: configs.unwrap_or_default() }));
            }
        }
        Ok(None)
    }

    async fn group_access(
        &mut self,
        admin: &Admin,
        group: &SubscriptionGroup,
    ) -> Result<Option<GroupAccess>, AdminError> {
        let access = unless(ErrorCode::GROUP_AUTHORIZATION, admin.group_access(group.consumer_group()).await)?;
        let allowed = access.as_ref().map_or(Some(&[][..]), |access| access.allowed.as_deref());
        self.require(&format!("group {}", group.consumer_group()), &[Read], allowed);
        Ok(access)
    }

    async fn group(&mut self, admin: &Admin, group: &SubscriptionGroup) -> Result<(), AdminError> {
        let (versions, properties) = (self.connect(admin).await?, admin.properties());
        let resource = format!("group {}", group.consumer_group());
        if properties.follows_kip_848() && !versions.has_kip_848() {
            self.note(Level::Problem, &resource, "group.protocol=consumer needs Kafka 4.0 or later");
        }
        if properties.given("group.instance.id").is_some() && !versions.has_static_members() {
            self.note(Level::Problem, &resource, "group.instance.id needs Kafka 2.3 or later");
        }
        let strategy = self.group_access(admin, group).await?.and_then(|access| access.strategy);
        if let Some(strategy) = strategy.filter(|it| is_another(it, properties) && !group.is_direct()) {
            let remedy = setting_for_strategy(&strategy);
            let text =
                format!("its members use the strategy {strategy}; unless each of them has this app's too, {remedy}");
            self.note(Level::Warning, resource, text);
        }
        Ok(())
    }

    async fn dead_letters(
        &mut self,
        producer: &Admin,
        topic: &Topic,
        sources: &[(Topic, Found)],
    ) -> Result<(), AdminError> {
        let Some(found) = self.topic(producer, topic, &[Write]).await? else { return Ok(()) };
        let (resource, policy) = (format!("topic {topic}"), found.config("cleanup.policy"));
        if policy.is_none() {
            self.note(
                Level::Warning,
                &resource,
                "its size limit and its cleanup.policy are not checked, as DescribeConfigs is refused",
            );
        } else if policy.is_some_and(|policy| policy.contains("compact")) {
            let text = "it is compacted, so it keeps one dead letter for each key, and takes none without a key";
            self.note(Level::Problem, &resource, text);
        }
        for (source, theirs) in sources {
            if policy.is_some() && theirs.largest_batch().is_none() {
                let text =
                    format!("its size limit is not compared with that of {source}, where DescribeConfigs is refused");
                self.note(Level::Warning, &resource, text);
            }
            if let Some((own, theirs)) =
                found.largest_batch().zip(theirs.largest_batch()).filter(|(own, theirs)| own < theirs)
            {
                let text = format!("its max.message.bytes is {own}, too small for the {theirs} that {source} allows");
                self.note(Level::Problem, &resource, text);
            }
        }
        Ok(())
    }

    async fn deferral(
        &mut self,
        producer: &Admin,
        topic: &Topic,
        sources: &[(Topic, Found)],
    ) -> Result<(), AdminError> {
        let reader = self.session.timed(self.session.app.admin_of_side_topics());
        self.topic(producer, topic, &[Write]).await?;
        let Some(found) = self.topic(&reader, topic, &[Read, DescribeConfigs]).await? else { return Ok(()) };
        let resource = format!("topic {topic}");
        if found.config("cleanup.policy").is_some_and(|policy| policy.trim() != "compact") {
            self.note(Level::Problem, &resource, "it holds messages that wait, so its cleanup.policy must be compact");
        }
        for (source, _) in sources.iter().filter(|(_, theirs)| theirs.partitions > found.partitions) {
            self.note(Level::Problem, &resource, format_args!("it needs as many partitions as {source}"));
        }
        Ok(())
    }

    async fn route(&mut self, admin: &Admin, group: &SubscriptionGroup, route: &RouteSpec) -> Result<(), AdminError> {
        let mut topics = vec![route.topic.clone()];
        if route.kind.pattern().is_some() {
            topics = admin.topics().await?;
            topics.retain(|topic| route.kind.takes_topic(&route.topic, topic) && group.matches(topic));
        }
        if topics.is_empty() {
            self.note(
                Level::Warning,
                format_args!("route {}", route.topic),
                "it matches no topic that this principal may describe",
            );
        }
        let mut sources = Vec::new();
        for topic in topics {
            sources.extend(self.topic(admin, &topic, &[Read]).await?.map(|found| (topic, found)));
        }
        let producer = self.session.timed(self.session.app.admin_of_producer());
        if let Some(topic) = route.give_up().and_then(|rule| rule.topic.as_ref()) {
            self.dead_letters(&producer, topic, &sources).await?;
        }
        // A schedule keeps what waits in the route's own topic.
        if let Some(deferral) = &route.deferral {
            self.deferral(&producer, deferral.topic().unwrap_or(&route.topic), &sources).await?;
        }
        self.transactions(&producer, group, route, &sources).await
    }

    /// An empty transaction under an id of its own fences nobody. The broker forgets the id in a week.
    async fn transactions(
        &mut self,
        producer: &Admin,
        group: &SubscriptionGroup,
        route: &RouteSpec,
        sources: &[(Topic, Found)],
    ) -> Result<(), AdminError> {
        let Some(make) = &route.transactions else { return Ok(()) };
        // The producer commits the offsets, and may have a principal of its own.
        self.group_access(producer, group).await?;
        for (source, _) in sources {
            self.topic(producer, source, &[Read]).await?;
        }
        let (backend, limit) = (self.session.app.backend(), self.session.timeout.unwrap_or(Duration::MAX));
        let begun = make(&backend.producer()).begin();
        let error = match tokio::time::timeout(limit, async { begun.await?.abort().await }).await {
            Ok(outcome) => outcome.err().map(|error| error.to_string()),
            Err(_) => Some(format!("no answer came within {limit:?}")),
        };
        if let Some(error) = error {
            self.note(
                Level::Problem,
                format_args!("route {}", route.topic),
                format_args!("cannot begin a transaction: {error}"),
            );
        }
        _ = backend.close(Instant::now());
        Ok(())
    }

    async fn fleet(&mut self) -> Result<(), AdminError> {
        let (app, session) = (&self.session.app, self.session);
        let Some(topic) = app.fleet_topic() else { return Ok(()) };
        self.topic(&session.timed(app.admin_of_producer()), topic, &[Write]).await?;
        let Some(found) = self.topic(&session.timed(app.admin_of_side_topics()), topic, &[Read]).await? else {
            return Ok(());
        };
        let resource = format!("topic {topic}");
        if found.config("cleanup.policy").is_some_and(|policy| policy.trim() != "compact") {
            self.note(Level::Problem, &resource, "it holds the fleet's pauses, so its cleanup.policy must be compact");
        }
        if found.partitions < 2 {
            self.note(Level::Problem, &resource, "the fleet needs 2 partitions");
        }
        Ok(())
    }

    /// What a handler sends to is known only if it is declared.
    async fn producer(&mut self) -> Result<(), AdminError> {
        let (app, producer) = (&self.session.app, self.session.timed(self.session.app.admin_of_producer()));
        self.connect(&producer).await?;
        producer.properties().risk().into_iter().for_each(|risk| self.note(Level::Warning, "producer", risk));
        let is_routes = |topic: &Topic| {
            app.routes().any(|(_, route)| route.topic == *topic || route.side_topics().any(|it| it == topic))
        };
        for topic in app.declared_topics().iter().map(|spec| spec.name()).filter(|topic| !is_routes(topic)) {
            self.topic(&producer, topic, &[Write]).await?;
        }
        Ok(())
    }
}

fn is_another(strategy: &str, properties: &Properties) -> bool {
    let is_of_kip_848 = strategy == "uniform";
    !is_of_kip_848
        && properties
            .get("partition.assignment.strategy")
            .is_some_and(|ours| !ours.split(',').any(|it| it.trim() == strategy))
}

pub(super) async fn run(session: &LoadedApp, console: &mut Console<'_>) -> Result<(), CliError> {
    let mut check = Check { session, releases: BTreeMap::new(), findings: Vec::new() };
    let routes = Vec::from_iter(session.app.routes());
    for routes in routes.chunk_by(|one, other| one.0 == other.0) {
        let (group, admin) = (routes[0].0, session.admin_of(routes[0].0));
        check.group(&admin, group).await?;
        for (_, route) in routes {
            check.route(&admin, group, route).await?;
        }
    }
    check.fleet().await?;
    check.producer().await?;
    #[cfg(feature = "__schema-registry")]
    if let Some(registry) = session.app.registry()?
        && let Err(failure) = registry.ping().await
    {
        let advice = "; if the program adds to these settings, give its client to AppBuilder::schema_registry";
        let advice = if session.builder.registry.is_none() { advice } else { "" };
        check.note(Level::Problem, "schema registry", format_args!("{failure}{advice}"));
    }

    let Check { releases, findings, .. } = check;
    for (brokers, release) in &releases {
        let release =
            release.map_or("an unknown release of Kafka".into(), |release| format!("Kafka {release} or later"));
        console.say(format_args!("The brokers at {brokers} answer as {release}."));
    }
    let clusters =
        Vec::from_iter(releases.iter().map(|(brokers, release)| json!({ "brokers": brokers, "release": release })));
    console.json(json!({ "clusters": clusters, "findings": findings }));
    if findings.is_empty() {
        console.say("The app has the topics and the permissions that its routes need.");
    } else {
        console.table(
            &["LEVEL", "RESOURCE", "FINDING"],
            findings.iter().map(|it| [it.level.to_string(), it.resource.clone(), it.text.clone()]),
        );
    }
    let has_problems = findings.iter().any(|finding| finding.level == Level::Problem);
    if has_problems { Err(CliError::new(Exit::Incomplete, "the app would not run as it should")) } else { Ok(()) }
}
