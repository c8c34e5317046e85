// Package planted lets tests turn on one known bug, to show that they notice it.
// Without the build tag "planted" every bug is the constant false.
package planted
