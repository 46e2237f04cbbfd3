//! What a principal may do.

/// An operation of an ACL that the framework needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display)]
pub(crate) enum Operation {
    Read,
    Write,
    DescribeConfigs,
}

impl Operation {
    pub(crate) fn from_code(code: i32) -> Option<Self> {
        [(3, Self::Read), (4, Self::Write), (10, Self::DescribeConfigs)].iter().find(|it| it.0 == code).map(|it| it.1)
    }
}

pub(crate) struct TopicAccess {
    pub(crate) partitions: usize,
    /// `None` if the broker is too old to say.
    pub(crate) allowed: Option<Vec<Operation>>,
}

pub(crate) struct GroupAccess {
    /// The assignment strategy of its members, if it has any.
    pub(crate) strategy: Option<String>,
    pub(crate) allowed: Option<Vec<Operation>>,
}
