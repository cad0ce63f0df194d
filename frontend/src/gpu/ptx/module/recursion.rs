//! Functions that come to call themselves.
//!
//! The outermost call is inlined like any other. An inner one puts the registers on the stack and
//! branches back to the start of that copy, whose end then branches to where the call was made.

use rustc_hash::FxHashSet;
use tilesim_isa::gpu::alu::Comparison;

use super::variables::{extent, require_local_room};
use super::{callee, for_each_statement};
use crate::gpu::ptx::scopes::Place;
use crate::gpu::ptx::{Label, Lowering, Scalar, Variable};
use crate::gpu::{Lowered, unsupported};
use crate::ptx::{Function, Statement};

pub(super) struct Recursion {
    /// Before the formals are first assigned, and after.
    entry: Label,
    head: Label,
    /// For each formal, its registers or its address.
    formals: Vec<Vec<Variable>>,
    /// 0 in the outermost call, or else which of `resumes` the call returns to, from 1.
    way_back: Variable,
    resumes: Vec<Label>,
    /// The address of the `.param` variables for its own calls, and how many bytes have a place.
    parameters: Option<(Scalar, u32)>,
}

impl<'p> Lowering<'_, 'p> {
    pub(super) fn is_recursive(&mut self, function: &'p Function) -> bool {
        let linkage = self.linkage();
        if let Some(&known) = linkage.is_recursive.get(&*function.name) {
            return known;
        }
        let (mut called, mut pending) = (FxHashSet::default(), vec![function]);
        let mut callbacks = &linkage.callbacks[..];
        while let Some(caller) = pending.pop() {
            for_each_statement(caller.statements(), &mut |statement| {
                let Statement::Instruction(instruction) = statement else { return };
                let Some(direct) = callee(instruction).map(|name| linkage.function(name)) else {
                    return;
                };
                let indirect = if direct.is_none() { std::mem::take(&mut callbacks) } else { &[] };
                let all = direct.into_iter().chain(indirect.iter().map(|it| it.0));
                pending.extend(all.filter(|it| called.insert(&*it.name)));
            });
        }
        let is_recursive = called.contains(&*function.name);
        linkage.is_recursive.insert(&function.name, is_recursive);
        is_recursive
    }

    /// Comes where every call begins, after the `formals` have been assigned since `entry`.
    pub(super) fn begin_recursion(
        &mut self,
        entry: Label,
        formals: Vec<Vec<Variable>>,
    ) -> Recursion {
        let (outermost, head) = (self.builder.constant(0, 32), self.builder.label());
        let way_back = self.builder.initialized_variable(outermost);
        self.builder.bind(head);
        Recursion { entry, head, formals, way_back, resumes: Vec::new(), parameters: None }
    }

    /// Gives all the `.param` variables of one call of `function` a single allocation.
    pub(super) fn allocate_parameters(
        &mut self,
        function: &Function,
        own: &mut Recursion,
    ) -> Lowered {
        let (mut bytes, mut widest) = (0u64, 1);
        for_each_statement(function.statements(), &mut |statement| {
            let Statement::Variables(variables) = statement else { return };
            let parameters = variables.iter().filter(|it| it.space == "param");
            for (size, alignment) in parameters.filter_map(|it| extent(it).ok()) {
                // They get their places in another order, so each may need all its padding.
                let padded = size.saturating_add(u64::from(alignment) - 1);
                (bytes, widest) = (bytes.saturating_add(padded), widest.max(alignment));
            }
        });
        require_local_room(bytes)?;
        let size = self.builder.constant(bytes, 32);
        own.parameters = Some((self.builder.allocate(None, size, widest, false), 0));
        Ok(())
    }

    /// A variable's place, if the current function is recursive. One that `is_listed` is among its
    /// `.param` variables, which get theirs in the order of their scopes.
    pub(super) fn place_in_frame(
        &mut self,
        bytes: u32,
        alignment: u32,
        is_listed: bool,
    ) -> Option<Place> {
        let own = self.linkage().frames.last_mut()?.recursion.as_mut()?;
        if let (true, Some((start, used))) = (is_listed, &mut own.parameters) {
            let offset = used.next_multiple_of(alignment);
            *used = offset + bytes;
            return Some(Place::Frame(*start, offset));
        }
        let bytes = self.builder.constant(bytes.into(), 32);
        Some(Place::Frame(self.builder.allocate(None, bytes, alignment, false), 0))
    }

    /// Calls the function of an open frame. Returns what its formals hold afterwards.
    pub(super) fn recur(
        &mut self,
        frame: usize,
        actuals: &[Vec<Scalar>],
    ) -> Lowered<Vec<Vec<Scalar>>> {
        let [resume, after] = [(); 2].map(|()| self.builder.label());
        let Some(own) = &mut self.linkage().frames[frame].recursion else {
            return unsupported("this recursive call");
        };
        own.resumes.push(resume);
        let (entry, head, way_back, number) =
            (own.entry, own.head, own.way_back, own.resumes.len());
        let (formals, available) = (own.formals.clone(), self.builder.open_scope());
        self.spend(self.builder.len_since(entry) / 8)?;
        self.guard.into_iter().for_each(|guard| self.builder.branch_unless(guard, after));
        let results = self.builder.preserving_registers(entry, |builder| {
            let number = builder.constant(number as u64, 32);
            builder.assign_all(&formals.concat(), &actuals.concat());
            builder.assign(None, way_back, number);
            builder.branch_if(None, head);
            builder.bind(resume);
            let of = |homes: &Vec<Variable>| homes.iter().map(|&it| builder.snapshot(it)).collect();
            formals.iter().map(of).collect()
        });
        self.builder.bind(after);
        self.builder.close_scope(available);
        Ok(results)
    }

    /// Sends each inner call back to where it was made.
    pub(super) fn end_recursion(&mut self, Recursion { way_back, resumes, .. }: Recursion) {
        let way_back = self.builder.snapshot(way_back);
        for (number, resume) in (1..).zip(resumes) {
            let is_it = self.builder.compare_with(Comparison::Equal, way_back, number);
            self.builder.branch_if(Some(is_it), resume);
        }
    }
}
