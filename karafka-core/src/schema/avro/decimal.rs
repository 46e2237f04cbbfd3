//! Decimals of any precision, between their text and their two's complement bytes. Nothing is ever rounded.

/// How many digits follow the point. A negative one stands for zeros before it.
pub(super) type Scale = i64;

/// Converting takes time by the square of this.
pub(super) const MOST_DIGITS: usize = 1000;

const TOO_LONG: &str = "a decimal has more than 1000 digits";
const NOT_A_NUMBER: &str = "it is not a decimal number";

pub(super) struct Decimal {
    is_negative: bool,
    /// From 0 to 9, the most significant first, without leading zeros.
    digits: Vec<u8>,
    pub(super) scale: Scale,
}

/// The same number in another base.
fn rebase(digits: &[u8], from: u32, to: u32) -> Vec<u8> {
    let mut least_first = Vec::<u8>::new();
    for digit in digits {
        let mut carry = u32::from(*digit);
        for place in &mut least_first {
            let sum = u32::from(*place) * from + carry;
            (*place, carry) = ((sum % to) as u8, sum / to);
        }
        while carry > 0 {
            least_first.push((carry % to) as u8);
            carry /= to;
        }
    }
    least_first.reverse();
    least_first
}

fn negate(bytes: &mut [u8]) {
    let mut carry = true;
    for byte in bytes.iter_mut().rev() {
        (*byte, carry) = (!*byte).overflowing_add(carry.into());
    }
}

impl Decimal {
    pub(super) fn from_bytes(bytes: &[u8], scale: Scale) -> Result<Self, &'static str> {
        if bytes.len() > MOST_DIGITS / 2 || scale.unsigned_abs() > MOST_DIGITS as u64 {
            return Err(TOO_LONG);
        }
        let (is_negative, mut magnitude) = (bytes.first().is_some_and(|first| *first >= 0x80), bytes.to_vec());
        if is_negative {
            negate(&mut magnitude);
        }
        Ok(Self { is_negative, digits: rebase(&magnitude, 256, 10), scale })
    }

    pub(super) fn parse(text: &str) -> Result<Self, &'static str> {
        let (number, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let unsigned = number.strip_prefix(['-', '+']).unwrap_or(number);
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        let (all, exponent) = ([whole, fraction].concat(), exponent.parse::<i16>().map_err(|_| NOT_A_NUMBER)?);
        if all.is_empty() || !all.bytes().all(|digit| digit.is_ascii_digit()) {
            return Err(NOT_A_NUMBER);
        }
        let digits = Vec::from_iter(all.trim_start_matches('0').bytes().map(|digit| digit - b'0'));
        let scale = fraction.len() as Scale - Scale::from(exponent);
        if digits.len() > MOST_DIGITS || scale.unsigned_abs() > MOST_DIGITS as u64 {
            return Err(TOO_LONG);
        }
        Ok(Self { is_negative: number.starts_with('-') && !digits.is_empty(), digits, scale })
    }

    /// `None` if that would change its value, or take more than `precision` digits.
    pub(super) fn with_scale(mut self, scale: Scale, precision: usize) -> Option<Self> {
        if !self.digits.is_empty() {
            let length = usize::try_from(self.digits.len() as Scale + scale - self.scale).ok()?;
            (length <= precision && self.digits.iter().skip(length).all(|digit| *digit == 0)).then_some(())?;
            self.digits.resize(length, 0);
        }
        Some(Self { scale, ..self })
    }

    /// As few bytes as it takes, but at least `size`.
    pub(super) fn to_bytes(&self, size: usize) -> Vec<u8> {
        let magnitude = rebase(&self.digits, 10, 256);
        let mut bytes = [vec![0; size.saturating_sub(magnitude.len()).max(1)], magnitude].concat();
        if self.is_negative {
            negate(&mut bytes);
        }
        let repeats_sign = bytes.len() > size.max(1) && (bytes[1] >= 0x80) == self.is_negative;
        bytes.split_off(repeats_sign.into())
    }
}

impl std::fmt::Display for Decimal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let digits = String::from_iter(self.digits.iter().map(|digit| char::from(b'0' + digit)));
        let (places, zeros) = (self.scale.max(0) as usize, if digits.is_empty() { 0 } else { (-self.scale).max(0) });
        let padded = format!("{digits:0>width$}{}", "0".repeat(zeros as usize), width = places + 1);
        let (whole, fraction) = padded.split_at(padded.len() - places);
        write!(f, "{}{whole}{}{fraction}", if self.is_negative { "-" } else { "" }, if places > 0 { "." } else { "" })
    }
}
