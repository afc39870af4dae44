// Turns a plan into a forest, in which each point needs one link, at no greater cost.
#pragma once

#include "transport/problem.h"

namespace ts3d::transport {

// Nodes are the points of both clouds. Threads may add links at once, but not to the same tree.
class Forest {
 public:
  struct alignas(16) Link {
    int parent, units;  // -1 and 0 at a root
    double length;
  };

  TS3D_HD Forest(Arena& arena, int nodes)
      : links_(arena.take<Link>(nodes)),
        trees_(arena.take<int>(nodes)),
        marks_(arena.take<int>(nodes)) {}

  TS3D_LANES void clear(int node) {
    links_[node] = {-1, 0, 0}, trees_[node] = node, marks_[node] = 0;
  }

  TS3D_LANES Link link(int node) const { return links_[node]; }

  // Each link has its own `stamp`, which is positive.
  TS3D_LANES void add(int node, Link link, int stamp) {
    const int tree = tree_of(node), other_tree = tree_of(link.parent);
    if (tree == other_tree) return break_cycle(node, link, stamp);
    trees_[tree] = other_tree;
    // The end that is nearer to its root has fewer links to turn round.
    int own = node, other = link.parent;
    while (own >= 0 && other >= 0) own = links_[own].parent, other = links_[other].parent;
    hang_end(node, link, own >= 0, -1);
  }

 private:
  TS3D_LANES int tree_of(int node) {
    while (trees_[node] != node) node = trees_[node] = trees_[trees_[node]];
    return node;
  }

  // Gives a new link to one of its ends, 0 for `node`. The links from there up to the root, or up
  // to `last`, whose own is dropped, are turned round.
  TS3D_LANES void hang_end(int node, Link link, int end, int last) {
    if (const int other = link.parent; end) link.parent = node, node = other;
    while (node >= 0) {
      const Link old = links_[node];
      links_[node] = link;
      if (node == last) return;
      link = {node, old.units, old.length};
      node = old.parent;
    }
  }

  // The two climb in turn, so that the cost is that of the cycle and not of the tree's depth.
  TS3D_LANES int common_ancestor(int node, int other, int stamp) {
    while (node < 0 || marks_[node] != stamp) {
      const int above = node < 0 ? -1 : (marks_[node] = stamp, links_[node].parent);
      node = other, other = above;
    }
    return node;
  }

  // The link that has the fewest units among some, and the end of the new link that it is above.
  struct Thinnest {
    int units, node, end;
  };

  // Mass can circle through the new link and the paths from its ends, whose links lose and gain in
  // turn. It goes the cheaper way round until a link runs dry.
  TS3D_LANES void break_cycle(int node, Link link, int stamp) {
    const int top = common_ancestor(node, link.parent, stamp);
    const auto around = [&](auto visit) {
      for (int end = 0; end < 2; ++end) {
        for (int at = end ? link.parent : node, sign = -1; at != top; sign = -sign) {
          const Link own = links_[at];
          visit(at, own, end, sign);
          at = own.parent;
        }
      }
    };
    double slope = link.length;
    Thinnest losing{INT32_MAX, -1, 0}, gaining{link.units, -1, 0};
    around([&](int at, Link own, int end, int sign) {
      slope += sign < 0 ? -own.length : own.length;
      if (sign < 0 && own.units < losing.units) losing = {own.units, at, end};
      if (sign > 0 && own.units < gaining.units) gaining = {own.units, at, end};
    });
    const Thinnest dry = slope < 0 ? losing : gaining;
    const int moved = slope < 0 ? dry.units : -dry.units;
    around([&](int at, Link own, int, int sign) { links_[at].units = own.units + sign * moved; });
    link.units += moved;
    if (dry.node >= 0) hang_end(node, link, dry.end, dry.node);
  }

  Link* links_;
  int *trees_, *marks_;  // a union-find of the trees, and who last passed each node
};

}  // namespace ts3d::transport
