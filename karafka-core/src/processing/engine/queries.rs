//! Batches partitions' offset lookups into few requests, and remembers who asked.

use std::mem::discriminant;

use litemap::LiteMap;

use super::env::Env;
use crate::kafka::client::LONGEST_LIST;
use crate::model::message::{SeekTarget, Topic, TopicPartition};
use crate::model::protocol::{Action, RequestId};
use crate::routing::handler::AssignmentId;
use crate::telemetry::events::OffsetQuery;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Question {
    Committed,
    /// The commits of all of the topic's partitions.
    TopicCommits,
    InLog(SeekTarget),
}

pub(crate) struct Query {
    pub(super) assignment: AssignmentId,
    pub(super) partition: TopicPartition,
    pub(super) ticket: u64,
    pub(super) question: Question,
    /// The lookup has failed before. A partition without a leader delays a whole request, so it gets its own.
    pub(super) alone: bool,
}

impl Query {
    fn goes_with(&self, other: &Self) -> bool {
        match (self.question, other.question) {
            (Question::Committed, Question::Committed) => true,
            (Question::TopicCommits, Question::TopicCommits) => self.partition.topic() == other.partition.topic(),
            (Question::InLog(a), Question::InLog(b)) => {
                !self.alone && !other.alone && discriminant(&a) == discriminant(&b)
            }
            _ => false,
        }
    }
}

pub(crate) enum Asker {
    Partitions(Vec<Query>),
    Topic(Topic, Vec<Query>),
    /// End offsets, for an observer's query or else for the watchdog.
    Ends(Vec<TopicPartition>, Option<OffsetQuery>),
}

#[derive(Default)]
pub(crate) struct Queries {
    /// A partition has one question at a time.
    unsent: LiteMap<TopicPartition, Query>,
    sent: LiteMap<RequestId, Asker>,
}

impl Queries {
    pub(super) fn push(&mut self, query: Query) {
        self.unsent.insert(query.partition.clone(), query);
    }

    /// The queries that wait for all of a topic's commits, if those are being looked up.
    fn waiting_for(&mut self, topic: &Topic) -> Option<&mut Vec<Query>> {
        self.sent.iter_mut().map(|(_, asker)| asker).find_map(|asker| match asker {
            Asker::Topic(asked, queries) if asked == topic => Some(queries),
            _ => None,
        })
    }

    pub(super) fn answered(&mut self, request: RequestId) -> Option<Asker> {
        self.sent.remove(&request)
    }
}

impl Env {
    pub(super) fn send_queries(&mut self) {
        if self.queries.unsent.is_empty() {
            return;
        }
        let mut requests: Vec<Vec<Query>> = Vec::new();
        let has_room =
            |request: &[Query]| request.len() < LONGEST_LIST || request[0].question == Question::TopicCommits;
        for (_, query) in std::mem::take(&mut self.queries.unsent) {
            match requests.iter_mut().find(|request| request[0].goes_with(&query) && has_room(request)) {
                Some(request) => request.push(query),
                None => requests.push(vec![query]),
            }
        }
        for queries in requests {
            let request = self.request();
            if queries[0].question == Question::TopicCommits {
                let topic = queries[0].partition.topic().clone();
                if let Some(waiting) = self.queries.waiting_for(&topic) {
                    waiting.extend(queries);
                    continue;
                }
                let partitions = self.catalog.partitions(&topic).collect();
                self.actions.push_back(Action::FindCommitted { request, partitions });
                self.queries.sent.insert(request, Asker::Topic(topic, queries));
                continue;
            }
            let target = |query: &Query| match query.question {
                Question::InLog(target) => Some((query.partition.clone(), target)),
                Question::Committed | Question::TopicCommits => None,
            };
            self.actions.push_back(match queries.iter().map(target).collect() {
                Some(targets) => Action::FindOffsets { request, targets },
                None => Action::FindCommitted {
                    request,
                    partitions: queries.iter().map(|query| query.partition.clone()).collect(),
                },
            });
            self.queries.sent.insert(request, Asker::Partitions(queries));
        }
    }

    pub(super) fn ask_for_ends(&mut self, partitions: Vec<TopicPartition>, observer: Option<OffsetQuery>) {
        if partitions.is_empty() {
            return observer.into_iter().for_each(|query| query.answer(|_| Ok(None), &self.source));
        }
        let request = self.request();
        let targets = partitions.iter().map(|partition| (partition.clone(), SeekTarget::End)).collect();
        self.actions.push_back(Action::FindOffsets { request, targets });
        self.queries.sent.insert(request, Asker::Ends(partitions, observer));
    }
}
