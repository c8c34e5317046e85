// Package simulation runs the real coordinator, placement, replica and lease logic,
// over real engines, in a made-up world where messages are lost, late and repeated,
// clocks drift, and nodes freeze and die. One seed decides everything.
//
// Raft is taken as given: there is one log, and a commit succeeds only in the latest term.
package simulation
