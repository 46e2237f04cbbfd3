//! Spans, log lines and trace context.
