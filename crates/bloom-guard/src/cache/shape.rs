//! The shape of a value's type: its fields and variants at every depth, as serde sees them.
//!
//! JSON that was written for one shape may decode as another, with a field silently missing. So
//! the shape is part of a cache's name. It is found by letting the type's `Deserialize` ask for its
//! parts: each run follows one path into the type, notes what is asked for at its end, and stops.

use std::{any::type_name, iter};

use serde::de::{self, DeserializeOwned, DeserializeSeed, IntoDeserializer, Visitor, value::Error};

const MAX_NODES: usize = 10_000;
/// These crates' types take whatever comes, and have no fields that a deploy could add.
const SELF_DESCRIBING: [&str; 4] = ["serde_json::", "time::", "rust_decimal::", "bigdecimal::"];

/// `None` if the type hides a part, as `flatten`, `untagged` and a tuple's later elements do.
pub(crate) fn shape_of<V: DeserializeOwned>() -> Option<String> {
    let mut lines = vec![type_name::<V>().to_owned()];
    let mut paths = vec![(Vec::new(), Vec::new())];
    while let Some((path, mut ancestors)) = paths.pop() {
        let mut node = None;
        V::deserialize(Walker { path: &path, node: &mut node }).ok();
        let Node { description, children } = node.filter(|_| lines.len() < MAX_NODES)?;
        lines.push(format!("{path:?} {description}"));
        // A type that holds itself has been described further up.
        if !ancestors.contains(&description) {
            ancestors.push(description);
            let into = |child| ([&path[..], &[child]].concat(), ancestors.clone());
            paths.extend((0..children).map(into));
        }
    }
    Some(lines.join("\n"))
}

struct Node {
    description: String,
    children: usize,
}

struct Walker<'a> {
    /// Which child to enter at each level.
    path: &'a [usize],
    node: &'a mut Option<Node>,
}

fn stop() -> Error {
    de::Error::custom("the walk has ended")
}

impl<'a> Walker<'a> {
    /// The next child on the path and its walker. At the path's end, it notes this node and stops.
    fn enter<T>(self, kind: &str, children: usize) -> Result<(usize, Self), Error> {
        let Some((&child, path)) = self.path.split_first() else {
            let description = format!("{} {kind}", type_name::<T>());
            *self.node = Some(Node { description, children });
            return Err(stop());
        };
        Ok((child, Self { path, node: self.node }))
    }

    fn leaf<T>(self, kind: &str) -> Result<T, Error> {
        self.enter::<T>(kind, 0).and(Err(stop()))
    }

    fn named<T>(self, names: &'static [&'static str]) -> Result<Field<'a>, Error> {
        let (child, walker) = self.enter::<T>(&format!("{names:?}"), names.len())?;
        Ok(Field { name: names.get(child).ok_or_else(stop)?, walker: Some(walker) })
    }
}

macro_rules! leaves {
    ($($method:ident)+) => {$(
        fn $method<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
            self.leaf(stringify!($method))
        }
    )+};
}

impl<'de> de::Deserializer<'de> for Walker<'_> {
    type Error = Error;

    leaves!(
        deserialize_bool deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64
        deserialize_i128 deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64
        deserialize_u128 deserialize_f32 deserialize_f64 deserialize_char deserialize_str
        deserialize_string deserialize_bytes deserialize_byte_buf deserialize_unit
        deserialize_ignored_any
    );

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        let name = type_name::<V::Value>();
        let is_known = SELF_DESCRIBING.iter().any(|known| name.starts_with(known));
        if is_known { self.leaf("any") } else { Err(stop()) }
    }

    /// A struct with a flattened field reads itself as a map with such keys.
    fn deserialize_identifier<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        Err(stop())
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: &str, _: V) -> Result<V::Value, Error> {
        self.leaf("unit")
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self.enter::<V::Value>("option", 1)?.1)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self.enter::<V::Value>("newtype", 1)?.1)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let (_, walker) = self.enter::<V::Value>("list", 1)?;
        visitor.visit_seq(de::value::SeqDeserializer::new(iter::once(walker)))
    }

    /// Reaching a later element would take a valid value for each one before it.
    fn deserialize_tuple<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, Error> {
        if len == 1 { self.deserialize_seq(visitor) } else { Err(stop()) }
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        len: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_tuple(len, visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.enter::<V::Value>("map", 2)? {
            (0, key) => visitor.visit_map(de::value::MapDeserializer::new(iter::once((key, ())))),
            (_, value) => visitor.visit_map(Field { name: "", walker: Some(value) }),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_map(self.named::<V::Value>(fields)?)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_enum(self.named::<V::Value>(variants)?)
    }
}

impl<'de> IntoDeserializer<'de> for Walker<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// One field of a struct, variant of an enum, or entry of a map.
struct Field<'a> {
    name: &'static str,
    walker: Option<Walker<'a>>,
}

impl<'de> de::MapAccess<'de> for Field<'_> {
    type Error = Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        key: K,
    ) -> Result<Option<K::Value>, Error> {
        key.deserialize(self.name.into_deserializer()).map(Some)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, value: V) -> Result<V::Value, Error> {
        value.deserialize(self.walker.take().ok_or_else(stop)?)
    }
}

impl<'de, 'a> de::EnumAccess<'de> for Field<'a> {
    type Error = Error;
    type Variant = Walker<'a>;

    fn variant_seed<V: DeserializeSeed<'de>>(
        self,
        name: V,
    ) -> Result<(V::Value, Walker<'a>), Error> {
        Ok((name.deserialize(self.name.into_deserializer())?, self.walker.ok_or_else(stop)?))
    }
}

impl<'de> de::VariantAccess<'de> for Walker<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        self.leaf("unit")
    }

    fn newtype_variant_seed<T: DeserializeSeed<'de>>(self, value: T) -> Result<T::Value, Error> {
        value.deserialize(self)
    }

    fn tuple_variant<V: Visitor<'de>>(self, _: usize, _: V) -> Result<V::Value, Error> {
        Err(stop())
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_map(self.named::<V::Value>(fields)?)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde::Deserialize;

    use super::*;

    /// The shape of a value that has `Inner` deep inside. Each such type has the same path.
    macro_rules! around {
        ($($inner:tt)+) => {{
            #[derive(Deserialize)]
            #[allow(dead_code)]
            $($inner)+
            #[derive(Deserialize)]
            #[allow(dead_code)]
            enum Choice { None, Several { all: BTreeMap<String, Vec<Option<(Inner,)>>> } }
            #[derive(Deserialize)]
            #[allow(dead_code)]
            struct Outer { id: uuid::Uuid, extra: serde_json::Value, parent: Option<Box<Outer>>, choice: Choice }
            shape_of::<Outer>()
        }};
    }

    #[test]
    fn a_change_at_any_depth_gives_another_shape() {
        let shapes = [
            around!(
                struct Inner {
                    a: i64,
                }
            ),
            around!(
                struct Inner {
                    a: i32,
                }
            ),
            around!(
                struct Inner {
                    a: i64,
                    b: Option<String>,
                }
            ),
            around!(
                struct Inner {
                    #[serde(rename = "b")]
                    a: i64,
                }
            ),
            around!(
                struct Inner(i64);
            ),
            around!(
                enum Inner {
                    A,
                }
            ),
            around!(
                enum Inner {
                    A,
                    B(i64),
                }
            ),
        ];
        let distinct: std::collections::BTreeSet<_> = shapes.iter().flatten().collect();
        assert_eq!(distinct.len(), shapes.len());
        assert_eq!(
            around!(
                struct Inner {
                    a: i64,
                }
            ),
            shapes[0]
        );
    }

    #[test]
    fn a_type_that_hides_a_part_has_no_shape() {
        assert_eq!(
            around!(
                struct Inner {
                    #[serde(flatten)]
                    a: BTreeMap<String, i64>,
                }
            ),
            None
        );
        assert_eq!(
            around!(
                #[serde(untagged)]
                enum Inner {
                    A(i64),
                }
            ),
            None
        );
        assert_eq!(
            around!(
                #[serde(tag = "kind")]
                enum Inner {
                    A { a: i64 },
                }
            ),
            None
        );
        assert_eq!(
            around!(
                struct Inner(i64, String);
            ),
            None
        );
    }
}
