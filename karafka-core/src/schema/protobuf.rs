//! Protobuf. A schema is a file, and the message indexes after its id say which of its messages the data is.

use std::collections::BTreeMap;
use std::io;

use base64::prelude::{BASE64_STANDARD, Engine};
use prost::encoding::{decode_varint, encode_varint};
use prost_reflect::{DescriptorPool, DynamicMessage, SerializeOptions};
use protox::file::{ChainFileResolver, File, FileResolver, GoogleFileResolver};
use serde::de::DeserializeOwned;

use super::codec::MOST_DEPTH;
use super::definition::Sources;
use super::framing::Framed;

/// The name that the schema itself is compiled under.
const ROOT: &str = "(schema).proto";
/// The deepest that braces may nest in a schema's text. Its parser has no limit of its own.
const MOST_BRACES: usize = 64;

pub(super) struct Protobuf {
    /// Java's client gives the entries of a map no index, and those that register a descriptor do. The first numbering
    /// is that of whoever registered the schema.
    numberings: [Names; 2],
    /// Only decoding without a generated type needs this. An import that the registry has built in may be missing.
    pool: Result<DescriptorPool, String>,
}

/// Each message's full name, by its indexes.
type Names = BTreeMap<Vec<u64>, String>;

struct Files(BTreeMap<String, File>);

impl FileResolver for Files {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        self.0.get(name).cloned().ok_or_else(|| protox::Error::file_not_found(name))
    }
}

/// A registry gives a file as text, or as a descriptor in Base64.
fn parse_file(name: &str, text: &str) -> Result<File, String> {
    if let Ok(descriptor) = BASE64_STANDARD.decode(text) {
        let mut file = File::decode_file_descriptor_proto(&*descriptor)
            .map_err(|error| error.to_string())?
            .file_descriptor_proto()
            .clone();
        file.name = Some(name.to_owned());
        return Ok(File::from_file_descriptor_proto(file));
    }
    let mut depths = text.bytes().scan(0_usize, |depth, byte| {
        *depth = (*depth + usize::from(byte == b'{')).saturating_sub(usize::from(byte == b'}'));
        Some(*depth)
    });
    if depths.any(|depth| depth > MOST_BRACES) {
        return Err(format!("it nests more than {MOST_BRACES} deep"));
    }
    File::from_source(name, text).map_err(|error| format!("{error:?}"))
}

fn compile(root: File, references: &BTreeMap<String, String>) -> Result<DescriptorPool, String> {
    let files = references.iter().map(|(name, text)| Ok((name.clone(), parse_file(name, text)?)));
    let mut resolver = ChainFileResolver::new();
    resolver.add(Files(files.chain([Ok((ROOT.to_owned(), root))]).collect::<Result<_, String>>()?));
    resolver.add(GoogleFileResolver::new());
    resolver.add(super::protobuf_imports::BuiltIn);
    let mut compiler = protox::Compiler::with_file_resolver(resolver);
    compiler.open_file(ROOT).map_err(|error| format!("its schema does not compile: {error:?}"))?;
    Ok(compiler.descriptor_pool())
}

fn number(root: &File, counts_maps: bool) -> Names {
    let (file, mut names) = (root.file_descriptor_proto(), Names::new());
    let mut scopes = vec![(Vec::new(), file.package().to_owned(), &file.message_type)];
    while let Some((outer, prefix, messages)) = scopes.pop() {
        let all = messages.iter().map(|message| (message, message.options.as_ref().is_some_and(|it| it.map_entry())));
        let numbered = (0..).zip(all.filter(|(_, is_map)| counts_maps || !is_map));
        for (index, (message, _)) in numbered.filter(|(_, (_, is_map))| !is_map) {
            let (indexes, name) = ([&outer[..], &[index]].concat(), format!("{prefix}.{}", message.name()));
            names.insert(indexes.clone(), name.trim_start_matches('.').to_owned());
            scopes.push((indexes, name, &message.nested_type));
        }
    }
    names
}

impl Protobuf {
    pub(super) fn parse(sources: &Sources) -> Result<Self, String> {
        let root = parse_file(ROOT, &sources.text)?;
        let is_descriptor = root.source().is_none();
        let numberings = [is_descriptor, !is_descriptor].map(|counts_maps| number(&root, counts_maps));
        Ok(Self { numberings, pool: compile(root, &sources.references) })
    }

    /// The message's full name, and its data. Where the numberings differ, an `expected` name decides.
    pub(super) fn split<'a>(&self, framed: Framed<'a>, expected: Option<&str>) -> Result<(&str, &'a [u8]), String> {
        let mut bytes = framed.in_header.unwrap_or(framed.data);
        let mut next = || decode_varint(&mut bytes).ok().filter(|zigzag| zigzag % 2 == 0).map(|zigzag| zigzag / 2);
        let indexes = match next().filter(|count| *count <= MOST_DEPTH as u64) {
            Some(0) => Some(vec![0]),
            count => count.and_then(|count| (0..count).map(|_| next()).collect()),
        };
        let indexes = indexes.ok_or("its message indexes are damaged")?;
        let names = self.numberings.iter().filter_map(|names| names.get(&indexes));
        let name = names
            .min_by_key(|name| Some(name.as_str()) != expected)
            .ok_or_else(|| format!("the schema has no message with the indexes {indexes:?}"))?;
        Ok((name, if framed.in_header.is_some() { framed.data } else { bytes }))
    }

    /// A message's indexes, as they are written.
    pub(super) fn indexes_of(&self, name: &str) -> Result<Vec<u8>, String> {
        let (indexes, _) = self.numberings[0]
            .iter()
            .find(|(_, known)| *known == name)
            .ok_or_else(|| format!("the schema has no message {name}"))?;
        let (numbers, mut bytes) = (if *indexes == [0] { &[][..] } else { indexes }, Vec::new());
        [numbers.len() as u64].iter().chain(numbers).for_each(|number| encode_varint(2 * number, &mut bytes));
        Ok(bytes)
    }

    /// Decodes by the schema alone, through Protobuf's JSON form.
    pub(super) fn decode<T: DeserializeOwned>(&self, framed: Framed<'_>) -> Result<T, String> {
        let ((name, data), pool) = (self.split(framed, None)?, self.pool.as_ref()?);
        let descriptor = pool.get_message_by_name(name).ok_or_else(|| format!("the schema has no message {name}"))?;
        let message = DynamicMessage::decode(descriptor, data).map_err(|error| error.to_string())?;
        let options = SerializeOptions::new()
            .use_proto_field_name(true)
            .stringify_64_bit_integers(false)
            .skip_default_fields(false);
        let mut json =
            serde_json::Serializer::with_formatter(Bounded(Vec::new(), (1 << 20) + 64 * data.len()), Shallow(0));
        message.serialize_with_options(&mut json, &options).map_err(|error| error.to_string())?;
        serde_json::from_slice(&json.into_inner().0).map_err(|error| error.to_string())
    }
}

/// Takes so many bytes. An empty message is two bytes, and its JSON has every field.
struct Bounded(Vec<u8>, usize);

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() > self.1 {
            return Err(io::Error::other("it declares far more values than its size allows"));
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Limits the depth of JSON as it is written. Each `Any` is decoded only then, with a new limit of its own.
struct Shallow(usize);

impl serde_json::ser::Formatter for Shallow {
    fn begin_object<W: io::Write + ?Sized>(&mut self, writer: &mut W) -> io::Result<()> {
        self.0 += 1;
        if self.0 > MOST_DEPTH / 4 { Err(io::Error::other("it nests too deeply")) } else { writer.write_all(b"{") }
    }

    fn end_object<W: io::Write + ?Sized>(&mut self, writer: &mut W) -> io::Result<()> {
        self.0 -= 1;
        writer.write_all(b"}")
    }
}
