//! Rewrites a writer's data as the reader's schema would have it, within a bounded time and memory.

use crate::schema::codec::MOST_DEPTH;

const ENDS: &str = "it ends too soon";
const TOO_MANY: &str = "it declares far more values than its size allows";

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
    FromUnion {
        branches: Vec<usize>,
        keeps_index: bool,
    },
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

pub(super) fn write_long(number: i64, out: &mut Vec<u8>) {
    let mut zigzag = ((number << 1) ^ (number >> 63)).cast_unsigned();
    while zigzag >= 0x80 {
        out.push(zigzag as u8 | 0x80);
        zigzag >>= 7;
    }
    out.push(zigzag as u8);
}

#[inline]
pub(super) fn require_end(rest: &[u8]) -> Result<(), String> {
    if rest.is_empty() { Ok(()) } else { Err(format!("{} bytes follow the end of its data", rest.len())) }
}

impl Resolution {
    pub(super) fn apply(&self, data: &[u8]) -> Result<Vec<u8>, String> {
        let (steps_left, most_bytes) = (100_000 + 8 * data.len(), (1 << 20) + 64 * data.len());
        let mut run = Run { steps: &self.0, data, out: Vec::with_capacity(data.len() + 32), steps_left, most_bytes };
        run.value(0, 0)?;
        require_end(run.data).map(|()| run.out)
    }
}

struct Run<'a> {
    steps: &'a [Step],
    /// What is left to read.
    data: &'a [u8],
    out: Vec<u8>,
    steps_left: usize,
    most_bytes: usize,
}

impl<'a> Run<'a> {
    fn take(&mut self, count: usize) -> Result<&'a [u8], String> {
        Ok(self.data.split_off(..count).ok_or(ENDS)?)
    }

    fn long(&mut self) -> Result<i64, String> {
        let mut zigzag = 0_u64;
        for shift in (0..64).step_by(7) {
            let byte = *self.data.split_off_first().ok_or(ENDS)?;
            zigzag |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok((zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed());
            }
        }
        Err("a number has more than 64 bits".into())
    }

    fn choice<T>(&mut self, among: &'a [T]) -> Result<(i64, &'a T), String> {
        let index = self.long()?;
        let chosen = usize::try_from(index).ok().and_then(|index| among.get(index));
        Ok((index, chosen.ok_or_else(|| format!("it picks number {index} of a union or an enum of {}", among.len()))?))
    }

    fn bytes(&mut self) -> Result<(), String> {
        let length = self.long()?;
        let bytes = self.take(length.try_into().map_err(|_| "a length is negative")?)?;
        write_long(length, &mut self.out);
        self.out.extend(bytes);
        Ok(())
    }

    fn value(&mut self, step: usize, depth: usize) -> Result<(), String> {
        self.steps_left =
            self.steps_left.checked_sub(1).filter(|_| self.out.len() <= self.most_bytes).ok_or(TOO_MANY)?;
        match &self.steps[step] {
            _ if depth > MOST_DEPTH => return Err(format!("it nests more than {MOST_DEPTH} deep")),
            Step::Copy(count) => self.take(*count).map(|bytes| self.out.extend(bytes))?,
            Step::Bytes => self.bytes()?,
            Step::Long(Number::Long) => write_long(self.long()?, &mut self.out),
            Step::Long(Number::Float) => self.long().map(|number| self.out.extend((number as f32).to_le_bytes()))?,
            Step::Long(Number::Double) => self.long().map(|number| self.out.extend((number as f64).to_le_bytes()))?,
            Step::FloatToDouble => {
                let float = f32::from_le_bytes(self.take(4)?.try_into().map_err(|_| ENDS)?);
                self.out.extend(f64::from(float).to_le_bytes());
            }
            Step::Enum(symbols) => write_long(self.choice(symbols)?.1.clone()?, &mut self.out),
            Step::Array(item) => self.blocks(|run| run.value(*item, depth + 1))?,
            Step::Map(item) => self.blocks(|run| run.bytes().and_then(|()| run.value(*item, depth + 1)))?,
            Step::FromUnion { branches, keeps_index } => {
                let (index, branch) = self.choice(branches)?;
                if *keeps_index {
                    write_long(index, &mut self.out);
                }
                self.value(*branch, depth + 1)?;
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
            let count = self.long()?;
            // A negative count is followed by the block's size, which may change.
            if count < 0 {
                self.long()?;
            }
            write_long(count.saturating_abs(), &mut self.out);
            if count == 0 {
                return Ok(());
            }
            (0..count.unsigned_abs()).try_for_each(|_| item(self))?;
        }
    }

    fn record(&mut self, fields: &[Field], order: Option<&[usize]>, depth: usize) -> Result<(), String> {
        let (start, mut written) = (self.out.len(), Vec::new());
        for field in fields {
            let from = self.out.len();
            match field {
                Field::Keep(name, step) => {
                    // Only the innermost field is named.
                    let named = |why: String| {
                        if why.starts_with("in the field") { why } else { format!("in the field {name}, {why}") }
                    };
                    self.value(*step, depth).map_err(named)?;
                }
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
