package architecture_test

import (
	"go/ast"
	"go/token"
	"testing"
)

// A header such as `if err := f(); err != nil` is usual Go. One that assigns to an outer variable, or calls a function
// for its effect, hides a step where readers expect only a question.
func TestHeadersOfIfAndSwitchOnlyDeclare(t *testing.T) {
	for _, f := range readSource(t) {
		for node := range ast.Preorder(f.File) {
			var first ast.Stmt
			switch node := node.(type) {
			case *ast.IfStmt:
				first = node.Init
			case *ast.SwitchStmt:
				first = node.Init
			case *ast.TypeSwitchStmt:
				first = node.Init
			}
			assignment, _ := first.(*ast.AssignStmt)
			declares := assignment != nil && assignment.Tok == token.DEFINE
			if first != nil && !declares {
				t.Errorf("%s: give this statement a line of its own", positions.Position(first.Pos()))
			}
		}
	}
}
