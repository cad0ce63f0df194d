//! Operations, regions and the scoping of values.

use std::rc::Rc;

use rustc_hash::FxHashMap;
use tilesim_isa::{Site, SiteId};

use super::cursor::{Cursor, Parsed};
use super::location::Locations;
use super::{Attribute, Module, Operation, Region, Type, Value, ValueInfo};

pub(super) fn parse<'t>(source: &'t str, call_site: &Site) -> Parsed<Module<'t>> {
    let mut parser = Parser { locations: Locations::read_aliases(source)?, ..Parser::default() };
    let mut text = Cursor::new(source);
    parser.aliases(&mut text)?;
    let mut root = parser.operation(&mut text)?;
    parser.aliases(&mut text)?;
    if !text.at_end() {
        return Err(text.expected("the end of the text"));
    }
    let mut sites = parser.locations.sites;
    inherit_sites(&mut root, sites.push(call_site.clone()));
    Ok(Module { root, sites, values: parser.values })
}

fn inherit_sites(op: &mut Operation, enclosing: SiteId) {
    if op.site == SiteId::UNKNOWN {
        op.site = enclosing;
    }
    for inner in op.regions.iter_mut().flat_map(|region| &mut region.operations) {
        inherit_sites(inner, op.site);
    }
}

#[derive(Default)]
struct Parser<'t> {
    locations: Locations<'t>,
    attribute_aliases: FxHashMap<&'t str, Attribute<'t>>,
    /// Result types by their text, since a module repeats a few of them thousands of times.
    result_types: FxHashMap<&'t str, Vec<Rc<Type<'t>>>>,
    values: Vec<ValueInfo<'t>>,
    /// The first value of each visible name, and how many values the name stands for.
    visible: FxHashMap<&'t str, (u32, u32)>,
    /// The keys of `visible` in the order of their definition.
    definitions: Vec<&'t str>,
}

impl<'t> Parser<'t> {
    fn aliases(&mut self, text: &mut Cursor<'t>) -> Parsed<()> {
        while text.eat("#") {
            let name = text.identifier()?;
            text.expect("=")?;
            if text.eat("loc") {
                text.group()?;
            } else {
                self.attribute_aliases.insert(name, Attribute::parse(text)?);
            }
        }
        Ok(())
    }

    /// The printer makes aliases only of affine maps and other attributes that nest nothing.
    fn resolve(&self, attribute: &mut Attribute<'t>) {
        match attribute {
            Attribute::Dialect { name, body: "" } => {
                if let Some(aliased @ Attribute::Dialect { .. }) = self.attribute_aliases.get(name)
                {
                    *attribute = aliased.clone();
                }
            }
            Attribute::List(items) => items.iter_mut().for_each(|item| self.resolve(item)),
            Attribute::Dictionary(entries) => {
                entries.iter_mut().for_each(|(_, value)| self.resolve(value))
            }
            _ => {}
        }
    }

    fn operation(&mut self, text: &mut Cursor<'t>) -> Parsed<Operation<'t>> {
        let names = if text.peek() == b'%' { text.list("=", result_name)? } else { Vec::new() };
        if text.peek() != b'"' {
            return Err(text.expected("an operation in the generic form"));
        }
        let name = text.raw_string()?;
        text.expect("(")?;
        let operands = text.list(")", |text| self.operand(text))?;
        let mut attributes = Vec::new();
        if text.eat("<{") {
            attributes = Attribute::parse_entries(text)?;
            text.expect(">")?;
        }
        let mut regions = Vec::new();
        if text.eat("(") {
            regions = text.list(")", |text| self.region(text))?;
        }
        if text.eat("{") {
            attributes.extend(Attribute::parse_entries(text)?);
        }
        attributes.iter_mut().for_each(|(_, attribute)| self.resolve(attribute));
        text.expect(":")?;
        text.group()?;
        text.expect("->")?;
        let results = self.results(text, &names)?;
        let location = self.locations.trailing(text)?.unwrap_or_default();
        for result in &results {
            self.values[result.index()].name = location.name;
        }
        Ok(Operation { name, operands, results, attributes, regions, site: location.site })
    }

    fn results(&mut self, text: &mut Cursor<'t>, names: &[(&'t str, u32)]) -> Parsed<Vec<Value>> {
        let several = text.peek() == b'(';
        let mut ahead = text.clone();
        if !several {
            ahead.eat("!");
            ahead.identifier()?;
        }
        if several || ahead.touches(b'<') {
            ahead.group()?;
        }
        let written = ahead.since(text.position);
        if !self.result_types.contains_key(written) {
            let types =
                if text.eat("(") { text.list(")", Type::parse)? } else { vec![Type::parse(text)?] };
            self.result_types.insert(written, types.into_iter().map(Rc::new).collect());
        }
        *text = ahead;
        let types = &self.result_types[written];
        if names.iter().map(|name| name.1 as usize).sum::<usize>() != types.len() {
            return Err(text.error("the results and their types differ in number"));
        }
        let first = self.values.len() as u32;
        self.values.extend(types.iter().map(|ty| ValueInfo { ty: ty.clone(), name: None }));
        let mut next = first;
        for &(name, count) in names {
            self.define(text, name, next, count)?;
            next += count;
        }
        Ok((first..next).map(Value).collect())
    }

    fn define(&mut self, text: &Cursor, name: &'t str, first: u32, count: u32) -> Parsed<()> {
        if self.visible.insert(name, (first, count)).is_some() {
            return Err(text.error(format!("%{name} is defined twice")));
        }
        self.definitions.push(name);
        Ok(())
    }

    fn operand(&self, text: &mut Cursor<'t>) -> Parsed<Value> {
        text.expect("%")?;
        let name = text.identifier()?;
        let index: u32 = if text.eat("#") { text.integer()? } else { 0 };
        match self.visible.get(name) {
            Some(&(first, count)) if index < count => Ok(Value(first + index)),
            _ => Err(text.error(format!("%{name} is not defined here"))),
        }
    }

    fn region(&mut self, text: &mut Cursor<'t>) -> Parsed<Region<'t>> {
        text.expect("{")?;
        let outer_definitions = self.definitions.len();
        let mut region = Region::default();
        if text.eat("^") {
            text.identifier()?;
            if text.eat("(") {
                region.arguments = text.list(")", |text| self.argument(text))?;
            }
            text.expect(":")?;
        }
        while !text.eat("}") {
            if text.peek() == b'^' {
                return Err(text.error("a region has more than one block"));
            }
            region.operations.push(self.operation(text)?);
        }
        for name in self.definitions.drain(outer_definitions..) {
            self.visible.remove(name);
        }
        Ok(region)
    }

    fn argument(&mut self, text: &mut Cursor<'t>) -> Parsed<Value> {
        text.expect("%")?;
        let name = text.identifier()?;
        text.expect(":")?;
        let ty = Rc::new(Type::parse(text)?);
        let location = self.locations.trailing(text)?.unwrap_or_default();
        let value = Value(self.values.len() as u32);
        self.values.push(ValueInfo { ty, name: location.name });
        self.define(text, name, value.0, 1)?;
        Ok(value)
    }
}

/// `%name`, or `%name:count` for several results.
fn result_name<'t>(text: &mut Cursor<'t>) -> Parsed<(&'t str, u32)> {
    text.expect("%")?;
    let name = text.identifier()?;
    Ok((name, if text.eat(":") { text.integer()? } else { 1 }))
}
