//! The lines that gave nothing to send, and why.

use std::fmt;

use serde::Serialize;

/// A line that gives no request or id.
#[derive(Serialize)]
pub struct BadLine {
    pub line: u64,
    pub text: String,
    pub cause: &'static str,
}

impl fmt::Display for BadLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}: {:?}, which {}", self.line, self.text, self.cause)
    }
}

#[derive(Default, Serialize)]
pub struct BadLines {
    pub unreadable: u64,
    pub first_unreadable: Option<BadLine>,
}

impl BadLines {
    pub fn add(&mut self, line: BadLine) {
        self.unreadable += 1;
        self.first_unreadable.get_or_insert(line);
    }

    pub fn note(&self) -> Option<String> {
        let first = self.first_unreadable.as_ref()?;
        Some(format!("unreadable lines: {}. The first is {first}", self.unreadable))
    }
}
