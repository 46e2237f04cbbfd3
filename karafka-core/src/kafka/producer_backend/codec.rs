//! How a record that doesn't fit its topic is compressed.

/// The codecs in the order that they are tried. Every consumer can read gzip, so zstd is used only
/// for what needs it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Codec {
    /// The producer's `compression.type`, which is none by default.
    #[default]
    Configured,
    Gzip,
    Zstd,
}

impl Codec {
    pub(super) fn stronger(self) -> Option<Self> {
        match self {
            Self::Configured => Some(Self::Gzip),
            Self::Gzip => cfg!(feature = "zstd").then_some(Self::Zstd),
            Self::Zstd => None,
        }
    }

    /// The codec's properties, at librdkafka's highest compression level.
    pub(super) fn settings(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Configured => &[],
            Self::Gzip => &[("compression.codec", "gzip"), ("compression.level", "9")],
            Self::Zstd => &[("compression.codec", "zstd"), ("compression.level", "12")],
        }
    }
}
