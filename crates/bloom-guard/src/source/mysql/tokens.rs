//! Splits a statement into words and names.

/// A longer statement is no DDL that anyone has written.
const MAX_TOKENS: usize = 100_000;

/// Texts are in lower case. Strings, comments and other signs leave no token.
pub(super) enum Token {
    Word(String),
    Quoted(String),
    Dot,
    Comma,
}

impl Token {
    pub(super) fn is(&self, keyword: &str) -> bool {
        matches!(self, Self::Word(word) if word == keyword)
    }

    pub(super) fn text(&self) -> &str {
        match self {
            Self::Word(text) | Self::Quoted(text) => text,
            Self::Dot | Self::Comma => "",
        }
    }
}

/// Each way in which the server may have read the text. A session's `sql_mode` says whether a
/// backslash escapes, and the server's version whether it runs what `/*!80000 … */` holds.
pub(super) fn readings(text: &str) -> Vec<Vec<Token>> {
    let either = |matters: bool| [true, false].into_iter().take(1 + usize::from(matters));
    let has_code_comment = text.contains("/*!") || text.contains("/*M!");
    let modes = either(text.contains('\\'))
        .flat_map(|escapes| either(has_code_comment).map(move |runs| (escapes, runs)));
    modes.filter_map(|(escapes, runs_comments)| split(text, escapes, runs_comments)).collect()
}

/// `None` if a quote or a comment is never closed, so that the server can't have read it this way.
fn split(mut text: &str, escapes: bool, runs_comments: bool) -> Option<Vec<Token>> {
    let is_in_word = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '$' || !c.is_ascii();
    let mut tokens = Vec::new();
    let mut is_in_comment = false;
    while let Some(first) = text.chars().next() {
        let code = text.strip_prefix("/*!").or(text.strip_prefix("/*M!")).filter(|_| runs_comments);
        let is_dashed =
            text.strip_prefix("--").is_some_and(|rest| rest.starts_with(char::is_whitespace));
        text = if let Some(code) = code {
            is_in_comment = true;
            code.trim_start_matches(|c: char| c.is_ascii_digit())
        } else if is_in_comment && let Some(rest) = text.strip_prefix("*/") {
            is_in_comment = false;
            rest
        } else if let Some(comment) = text.strip_prefix("/*") {
            comment.split_once("*/")?.1
        } else if is_dashed || first == '#' {
            text.split_once('\n').map_or("", |(_, rest)| rest)
        } else if matches!(first, '\'' | '"' | '`') {
            let (inside, rest) = quoted(&text[1..], first, escapes && first != '`')?;
            // Under ANSI_QUOTES, double quotes make a name.
            tokens.extend((first != '\'').then(|| Token::Quoted(inside.to_lowercase())));
            rest
        } else if is_in_word(first) {
            let (word, rest) = text.split_at(text.find(|c| !is_in_word(c)).unwrap_or(text.len()));
            tokens.push(Token::Word(word.to_lowercase()));
            rest
        } else {
            tokens.extend((first == '.').then_some(Token::Dot));
            tokens.extend((first == ',').then_some(Token::Comma));
            &text[1..]
        };
        if tokens.len() > MAX_TOKENS {
            return None;
        }
    }
    Some(tokens)
}

/// What comes before the closing quote, and what after it.
fn quoted(text: &str, quote: char, escapes: bool) -> Option<(String, &str)> {
    let mut inside = String::new();
    let mut rest = text.chars();
    loop {
        match rest.next()? {
            '\\' if escapes => inside.push(rest.next()?),
            letter if letter != quote => inside.push(letter),
            _ if rest.as_str().starts_with(quote) => inside.extend(rest.next()),
            _ => return Some((inside, rest.as_str())),
        }
    }
}
