-- Empty for a session that has no tenant, so that one comparison, and one index, serves both kinds.
ALTER TABLE tierline.sessions ADD COLUMN tenant bytea NOT NULL DEFAULT '';
CREATE INDEX sessions_by_tenant ON tierline.sessions (tenant, updated, name) WHERE updated NOTNULL;
CREATE INDEX sessions_by_tenant_and_owner ON tierline.sessions (tenant, owner, updated, name) WHERE owner NOTNULL;
CREATE INDEX sessions_that_ask_by_tenant ON tierline.sessions (tenant, updated, name) WHERE questions > 0;

-- As `append`, with the summary's tenant.
ALTER FUNCTION tierline.append RENAME TO append_records;
CREATE FUNCTION tierline.append_for_tenant(
    _name bytea, _epoch bigint, _claim uuid, _erase boolean, _taken bigint[],
    _seq bigint[], _type text[], _version integer[], _at bigint[], _path bytea[], _actor bytea[],
    _payload bytea[], _salt bytea[], _hash bytea[],
    _agent bytea, _goal bytea, _status text, _updated timestamptz, _owner bytea, _questions integer, _due timestamptz,
    _tenant bytea
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _outcome text := tierline.append_records(
        _name, _epoch, _claim, _erase, _taken, _seq, _type, _version, _at, _path, _actor, _payload, _salt, _hash,
        _agent, _goal, _status, _updated, _owner, _questions, _due);
BEGIN
    IF _outcome = 'stored' AND _updated NOTNULL THEN
        UPDATE tierline.sessions SET tenant = _tenant WHERE name = _name AND tenant <> _tenant;
    END IF;
    RETURN _outcome;
END $$;

-- For a process of schema 1 that is still connected. It would run a tenant's session as if that had no tenant.
CREATE FUNCTION tierline.append(
    _name bytea, _epoch bigint, _claim uuid, _erase boolean, _taken bigint[],
    _seq bigint[], _type text[], _version integer[], _at bigint[], _path bytea[], _actor bytea[],
    _payload bytea[], _salt bytea[], _hash bytea[],
    _agent bytea, _goal bytea, _status text, _updated timestamptz, _owner bytea, _questions integer, _due timestamptz
) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM tierline.sessions WHERE name = _name AND tenant <> '') THEN
        RAISE 'this session belongs to a tenant, which only a newer Tierline can serve';
    END IF;
    RETURN tierline.append_records(
        _name, _epoch, _claim, _erase, _taken, _seq, _type, _version, _at, _path, _actor, _payload, _salt, _hash,
        _agent, _goal, _status, _updated, _owner, _questions, _due);
END $$;
