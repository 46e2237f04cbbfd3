//! Makes text safe for a terminal, and short enough for one log line.

use crate::model::message::TopicPartition;

const LONGEST_LINE: usize = 2000;
const MOST_RUNS: usize = 12;

/// Whether a character is a terminal control, a line separator or a bidirectional override.
pub(crate) fn is_terminal_control(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes what a terminal would act on. Errors can quote messages, which may hold line breaks and terminal escapes.
pub(crate) fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if is_terminal_control(character) { safe.extend(character.escape_default()) } else { safe.push(character) }
    }
    safe
}

/// Truncates and escapes text.
pub(crate) fn one_line(text: &str) -> String {
    printable(&format!("{text:.LONGEST_LINE$}"))
}

/// Lists partitions as ranges, such as `orders 0-3, 7; refunds 2`. The text is short, however many partitions there
/// are.
pub(super) fn summary(partitions: &[TopicPartition]) -> String {
    let mut sorted: Vec<_> = partitions.iter().collect();
    sorted.sort();
    let follows = |a: &&TopicPartition, b: &&TopicPartition| {
        a.topic() == b.topic() && a.partition().get().checked_add(1) == Some(b.partition().get())
    };
    let (mut text, mut topic, mut left) = (String::new(), None, sorted.len());
    for run in sorted.chunk_by(follows).take(MOST_RUNS) {
        let (first, last) = (run[0], run[run.len() - 1]);
        text += &match topic.replace(first.topic()) {
            Some(same) if same == first.topic() => format!(", {}", first.partition()),
            Some(_) => format!("; {} {}", first.topic(), first.partition()),
            None => format!("{} {}", first.topic(), first.partition()),
        };
        if run.len() > 1 {
            text += &format!("-{}", last.partition());
        }
        left -= run.len();
    }
    if left > 0 { format!("{text} and {left} more") } else { text }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(topic: &str, numbers: impl IntoIterator<Item = i32>) -> Vec<TopicPartition> {
        numbers.into_iter().map(|number| TopicPartition::new(topic, number)).collect()
    }

    #[test]
    fn control_characters_stay_text() {
        assert_eq!(one_line("a\nb\x1b[0m é"), "a\\nb\\u{1b}[0m é");
        assert_eq!(one_line("a\u{202e}b"), "a\\u{202e}b");
    }

    #[test]
    fn partitions_are_summed_up_in_runs() {
        assert_eq!(summary(&[of("refunds", [8]), of("orders", [7, 1, 0, 2])].concat()), "orders 0-2, 7; refunds 8");
        assert_eq!(summary(&of("orders", 0..1000)), "orders 0-999");
        let scattered = summary(&of("orders", (0..2000).step_by(2)));
        assert_eq!(scattered, "orders 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22 and 988 more");
    }
}
