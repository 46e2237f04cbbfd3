//! Lists of numbers as text: each an Elias gamma code, joined and written as base64url digits.

use std::ops::Range;

use crate::model::message::Offset;

pub(super) const DIGITS: &[u8; 64] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
pub(super) const DIGIT_BITS: usize = 6;

pub(super) fn value_of(digit: u8) -> Option<usize> {
    DIGITS.iter().position(|known| *known == digit)
}

/// The length in bits of a positive number's gamma code.
fn length(number: u64) -> usize {
    2 * number.ilog2() as usize + 1
}

#[derive(Default)]
pub(super) struct Writer {
    digits: Vec<u8>,
    bits: usize,
}

impl Writer {
    /// Appends a positive number's gamma code: one zero for each of its bits after the first, then the number.
    pub(super) fn push(&mut self, number: u64) {
        for bit in (0..length(number)).rev() {
            self.digits.resize(self.bits / DIGIT_BITS + 1, 0);
            let set = bit < 64 && number >> bit & 1 == 1;
            self.digits[self.bits / DIGIT_BITS] |= u8::from(set) << (DIGIT_BITS - 1 - self.bits % DIGIT_BITS);
            self.bits += 1;
        }
    }

    /// The digits, padded with zero bits.
    pub(super) fn finish(self) -> Vec<u8> {
        self.digits.into_iter().map(|digit| DIGITS[usize::from(digit)]).collect()
    }
}

/// Decodes a list of numbers, all of which are positive.
pub(super) fn read(text: &[u8]) -> Option<Vec<i64>> {
    let digits = text.iter().copied().map(value_of).collect::<Option<Vec<_>>>()?;
    let mut bits = digits.into_iter().flat_map(|digit| (0..DIGIT_BITS).rev().map(move |bit| digit >> bit & 1 == 1));
    let mut numbers = Vec::new();
    // Zeros without a one after them are the padding.
    while let Some(width) = bits.position(|bit| bit) {
        numbers.push((0..width).try_fold(1_i64, |number, _| number.checked_mul(2)?.checked_add(bits.next()?.into()))?);
    }
    Some(numbers)
}

/// Done offsets, run-length encoded from the committed offset on: not done, done, and so on.
pub(super) struct Runs {
    pub(super) digits: Vec<u8>,
    /// The end of the last range that fitted, if a later one did not.
    pub(super) cut_at: Option<Offset>,
}

/// As many of the `done` ranges as fit in `room` digits, lowest first. The ranges must ascend, and begin above
/// `offset`.
pub(super) fn write_runs(offset: Offset, done: impl Iterator<Item = Range<Offset>>, room: usize) -> Runs {
    let (mut done, mut writer, mut position) = (done.peekable(), Writer::default(), offset);
    while let Some(mut range) = done.next() {
        while let Some(touching) = done.next_if(|next| next.start <= range.end) {
            range.end = range.end.max(touching.end);
        }
        let (gap, run) = (range.start.since(position), range.end.since(range.start));
        if gap == 0 || run == 0 || writer.bits + length(gap) + length(run) > room.saturating_mul(DIGIT_BITS) {
            return Runs { digits: writer.finish(), cut_at: Some(position) };
        }
        writer.push(gap);
        writer.push(run);
        position = range.end;
    }
    Runs { digits: writer.finish(), cut_at: None }
}

pub(super) fn read_runs(offset: Offset, runs: &[u8]) -> Option<Vec<Range<Offset>>> {
    let mut edges = Vec::new();
    for length in read(runs)? {
        edges.push(Offset::new(edges.last().unwrap_or(&offset).get().checked_add(length)?));
    }
    edges.len().is_multiple_of(2).then(|| edges.chunks_exact(2).map(|pair| pair[0]..pair[1]).collect())
}
