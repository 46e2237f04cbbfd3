//! Avro's binary encoding of numbers and lengths, and the bound on what a datum may make of its bytes.

const ENDS: &str = "it ends too soon";
pub(super) const TOO_MANY: &str = "it declares far more values than its size allows";

pub(super) fn write_long(number: i64, out: &mut Vec<u8>) {
    let mut zigzag = ((number << 1) ^ (number >> 63)).cast_unsigned();
    while zigzag >= 0x80 {
        out.push(zigzag as u8 | 0x80);
        zigzag >>= 7;
    }
    out.push(zigzag as u8);
}

pub(super) fn write_bytes(bytes: &[u8], out: &mut Vec<u8>) {
    write_long(bytes.len() as i64, out);
    out.extend(bytes);
}

/// What is left of a datum.
#[derive(Clone)]
pub(super) struct Input<'a> {
    data: &'a [u8],
    /// Some values take no bytes, so a few bytes could stand for any number of them.
    values_left: usize,
}

impl<'a> Input<'a> {
    pub(super) fn new(data: &'a [u8]) -> Self {
        Self { data, values_left: 100_000 + 4 * data.len() }
    }

    /// Counts one value. A long name from the schema counts as several, since it may be copied.
    #[inline]
    pub(super) fn count(&mut self, name: &str) -> Result<(), &'static str> {
        self.values_left = self.values_left.checked_sub(1 + name.len() / 64).ok_or(TOO_MANY)?;
        Ok(())
    }

    #[inline]
    pub(super) fn take(&mut self, count: usize) -> Result<&'a [u8], &'static str> {
        self.data.split_off(..count).ok_or(ENDS)
    }

    #[inline]
    pub(super) fn array<const N: usize>(&mut self) -> Result<[u8; N], &'static str> {
        self.take(N)?.try_into().map_err(|_| ENDS)
    }

    #[inline]
    pub(super) fn long(&mut self) -> Result<i64, &'static str> {
        let mut zigzag = 0_u64;
        for shift in (0..64).step_by(7) {
            let byte = *self.data.split_off_first().ok_or(ENDS)?;
            zigzag |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok((zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed());
            }
        }
        Err("a number has more than 64 bits")
    }

    #[inline]
    pub(super) fn bytes(&mut self) -> Result<&'a [u8], &'static str> {
        let length = self.long()?.try_into().map_err(|_| "a length is negative")?;
        self.take(length)
    }

    /// A union's branch or an enum's symbol.
    #[inline]
    pub(super) fn choice<'b, T>(&mut self, among: &'b [T]) -> Result<&'b T, &'static str> {
        let chosen = usize::try_from(self.long()?).ok().and_then(|index| among.get(index));
        chosen.ok_or("it picks a branch or a symbol that its union or enum lacks")
    }

    /// How many items the next block of an array or a map has. None ends it.
    #[inline]
    pub(super) fn block(&mut self) -> Result<u64, &'static str> {
        let count = self.long()?;
        // A negative count is followed by the block's size.
        if count < 0 {
            self.long()?;
        }
        Some(count.unsigned_abs()).filter(|count| *count <= self.values_left as u64).ok_or(TOO_MANY)
    }

    #[inline]
    pub(super) fn end(&self) -> Result<(), String> {
        if self.data.is_empty() { Ok(()) } else { Err(format!("{} bytes follow the end of its data", self.data.len())) }
    }
}
