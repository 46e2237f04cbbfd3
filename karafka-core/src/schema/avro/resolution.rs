//! Rewrites a writer's data as the reader's schema would have it, within a bounded time and memory.

use super::wire::{Input, TOO_MANY, write_bytes, write_long};
use super::write::in_field;
use crate::schema::codec::MOST_DEPTH;

pub(super) enum Number {
    Long,
    Float,
    Double,
}

pub(super) enum Field {
    Keep(String, usize),
    Drop(usize),
    Default(Vec<u8>),
}

/// What to do with one value. A `usize` in a container is the index of another step.
pub(super) enum Step {
    /// So many bytes.
    Copy(usize),
    Bytes,
    Long(Number),
    FloatToDouble,
    /// Each symbol's new index.
    Enum(Vec<Result<i64, String>>),
    Array(usize),
    Map(usize),
    FromUnion(Vec<usize>),
    IntoUnion(i64, usize),
    /// `order` lists the fields that are written in the reader's order, if that is another.
    Record {
        fields: Vec<Field>,
        order: Option<Vec<usize>>,
    },
    /// The schemas don't match here. That is an error only for data that gets here.
    Fail(String),
}

/// The first step is the root's.
pub(super) struct Resolution(pub(super) Vec<Step>);

impl Resolution {
    pub(super) fn apply(&self, data: &[u8]) -> Result<Vec<u8>, String> {
        let (out, most_bytes) = (Vec::with_capacity(data.len() + 32), (1 << 20) + 64 * data.len());
        let mut run = Run { steps: &self.0, input: Input::new(data), out, most_bytes };
        run.value(0, 0)?;
        run.input.end().map(|()| run.out)
    }
}

struct Run<'a> {
    steps: &'a [Step],
    input: Input<'a>,
    out: Vec<u8>,
    most_bytes: usize,
}

impl Run<'_> {
    fn bytes(&mut self) -> Result<(), String> {
        Ok(self.input.bytes().map(|bytes| write_bytes(bytes, &mut self.out))?)
    }

    fn value(&mut self, step: usize, depth: usize) -> Result<(), String> {
        let Self { input, out, .. } = self;
        input.count("")?;
        match &self.steps[step] {
            _ if out.len() > self.most_bytes => return Err(TOO_MANY.into()),
            _ if depth > MOST_DEPTH => return Err(format!("it nests more than {MOST_DEPTH} deep")),
            Step::Copy(count) => out.extend(input.take(*count)?),
            Step::Bytes => self.bytes()?,
            Step::Long(Number::Long) => write_long(input.long()?, out),
            Step::Long(Number::Float) => out.extend((input.long()? as f32).to_le_bytes()),
            Step::Long(Number::Double) => out.extend((input.long()? as f64).to_le_bytes()),
            Step::FloatToDouble => out.extend(f64::from(f32::from_le_bytes(input.array()?)).to_le_bytes()),
            Step::Enum(symbols) => write_long(input.choice(symbols)?.clone()?, out),
            Step::Array(item) => self.blocks(|run| run.value(*item, depth + 1))?,
            Step::Map(item) => self.blocks(|run| run.bytes().and_then(|()| run.value(*item, depth + 1)))?,
            Step::FromUnion(branches) => {
                let branch = *input.choice(branches)?;
                self.value(branch, depth)?;
            }
            Step::IntoUnion(index, branch) => {
                write_long(*index, &mut self.out);
                self.value(*branch, depth)?;
            }
            Step::Record { fields, order } => self.record(fields, order.as_deref(), depth + 1)?,
            Step::Fail(why) => return Err(why.clone()),
        }
        Ok(())
    }

    fn blocks(&mut self, mut item: impl FnMut(&mut Self) -> Result<(), String>) -> Result<(), String> {
        loop {
            let count = self.input.block()?;
            write_long(count.cast_signed(), &mut self.out);
            if count == 0 {
                return Ok(());
            }
            (0..count).try_for_each(|_| item(self))?;
        }
    }

    fn record(&mut self, fields: &[Field], order: Option<&[usize]>, depth: usize) -> Result<(), String> {
        let (start, mut written) = (self.out.len(), Vec::new());
        for field in fields {
            let from = self.out.len();
            match field {
                Field::Keep(name, step) => self.value(*step, depth).map_err(|why| in_field(name, why))?,
                Field::Default(data) => self.out.extend(data),
                Field::Drop(step) => {
                    self.value(*step, depth)?;
                    self.out.truncate(from);
                    continue;
                }
            }
            written.extend(order.map(|_| from - start..self.out.len() - start));
        }
        if let Some(order) = order {
            let unordered = self.out.split_off(start);
            order.iter().for_each(|field| self.out.extend(&unordered[written[*field].clone()]));
        }
        Ok(())
    }
}
