//! A route's pattern, which a raw path must match byte for byte.

/// A key's parts, and then empty ones.
pub(super) type KeyTexts<'a> = [&'a str; 3];

pub(crate) struct Route(Vec<Segment>);

#[derive(PartialEq)]
enum Segment {
    Literal(String),
    /// The part of the key with this index.
    Key(usize),
    /// Any other parameter.
    Other,
}

impl Route {
    /// An error has the cause and the fix.
    pub(crate) fn parse(pattern: &str, columns: &[String]) -> Result<Self, String> {
        let example: String = columns.iter().map(|column| format!("/{{{column}}}")).collect();
        let refuse =
            |cause: &str| format!("this route {cause}. Fix: write it as in \"/things{example}\"");
        if !pattern.starts_with('/') || pattern.contains(['?', '#', '*']) {
            return Err(refuse("must begin with `/`, and have no query or wildcard"));
        }
        if !pattern.bytes().all(|byte| byte.is_ascii_graphic())
            && columns.iter().all(|c| is_plain(c))
        {
            return Err(
                "a path comes percent-encoded. Fix: write `é` as %C3%A9, and a space as %20".into(),
            );
        }
        let segment =
            |text: &str| match text.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')) {
                Some(name) if !name.contains(['{', '}']) => Ok(columns
                    .iter()
                    .position(|column| column == name)
                    .map_or(Segment::Other, Segment::Key)),
                _ if text.contains(['{', '}']) => {
                    Err(refuse("has a parameter that is not a whole segment"))
                }
                _ => Ok(Segment::Literal(text.into())),
            };
        let segments = pattern.split('/').map(segment).collect::<Result<Vec<_>, _>>()?;
        for (index, column) in columns.iter().enumerate() {
            if segments.iter().filter(|segment| **segment == Segment::Key(index)).count() != 1 {
                return Err(refuse(&format!(
                    "must have the key's column as a parameter, {{{column}}}, once"
                )));
            }
        }
        Ok(Self(segments))
    }

    pub(crate) fn key_in<'a>(&self, path: &'a str) -> Option<KeyTexts<'a>> {
        let mut key = KeyTexts::default();
        let mut texts = path.split('/');
        for segment in &self.0 {
            match (segment, texts.next()?) {
                (Segment::Literal(literal), text) if literal == text => {}
                (Segment::Key(index), text) if !text.is_empty() => key[*index] = text,
                // Something like `..` could lead the application to another row.
                (Segment::Other, text) if is_plain(text) => {}
                _ => return None,
            }
        }
        texts.next().is_none().then_some(key)
    }
}

/// True if a segment means the same to every framework.
pub(super) fn is_plain(text: &str) -> bool {
    !text.is_empty()
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}
